name: returns
lasts: conversation
per: order
initial: new
tools: [look_up]
states:
  new: {accepting: true}
  eligible: {accepting: true, tools: [refund]}
  paid_back: {accepting: true}
transitions:
  - {source: new, trigger: look_up, dest: eligible}
  - {source: eligible, trigger: refund, dest: paid_back}
facts:
  orders: {from: look_up, key: args.order}
rules:
  own_order:
    tools: [refund]
    require: orders[args.order].customer == given.user
  small:
    tools: [refund]
    require: args.cents <= 100
    else: approval
  long_stay:
    tools: [book]
    require: args.nights <= 3
    else: approval
    role: supervisor
    within: 2s
  suite:
    tools: [book]
    require: args.room != 'suite'
    else: approval
    role: manager
confirm:
  book: "'Ticket %d is for the %s.'.format([args.ticket, args.room])"
