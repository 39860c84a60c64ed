name: orders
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
