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
