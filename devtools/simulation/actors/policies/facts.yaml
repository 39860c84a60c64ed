name: orders
facts:
  orders: {from: look_up, key: args.order}
  refunds: {from: refund, key: args.order, value: result.ticket}
rules:
  own_order:
    tools: [refund]
    require: orders[args.order].customer == given.user
  small:
    tools: [refund]
    require: args.cents <= 100
    else: approval
  once:
    tools: [refund]
    require: "!(args.order in refunds)"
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
  book: "'That is %d nights on ticket %d.'.format([args.nights, args.ticket])"
