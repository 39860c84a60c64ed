name: refunds
lasts: conversation
per: order_id
initial: unseen
tools: [find_order]
states:
  unseen: {accepting: true}
  open: {accepting: true, tools: [issue_refund]}
  refunded: {accepting: true}
transitions:
  - {source: unseen, trigger: find_order, dest: open}
  - {source: open, trigger: issue_refund, dest: refunded}
facts:
  orders: {from: find_order, key: args.order_id}
rules:
  within_price:
    tools: [issue_refund]
    require: args.cents <= orders[args.order_id].cents
    says: That is more than the order cost.
