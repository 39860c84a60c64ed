name: orders
lasts: conversation
per: order
initial: unseen
tools: [look_up]
states:
  unseen: {accepting: true}
  open: {accepting: true, tools: [refund]}
  refunded: {accepting: true}
transitions:
  - {source: unseen, trigger: look_up, dest: open}
  - {source: open, trigger: refund, dest: refunded}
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
