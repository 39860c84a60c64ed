# yaml-language-server: $schema=../machines/schema.json
name: refunds
doc: What a shop pays back, with the promises that follow from that.
given: {user: string}
lasts: conversation
per: order_id
initial: unseen
tools: [find_order]

states:
  unseen: {accepting: true}
  open: {accepting: true, tools: [issue_refund]}
  refunded: {accepting: true}

transitions:
  - {source: unseen, trigger: find_order, when: result.is_paid, dest: open}
  - {source: open, trigger: issue_refund, dest: refunded}

facts:
  orders: {from: find_order, key: args.order_id}
  refunded: {from: issue_refund, key: args.order_id, value: args.cents}
  total: {from: issue_refund, initial: 0, value: total + args.cents}

let:
  order: orders[args.order_id]

rules:
  own_order:
    tools: [issue_refund]
    require: order.customer == given.user
    says: That is another customer's order.
  within_price:
    tools: [issue_refund]
    require: args.cents > 0 && args.cents <= order.cents
    says: A refund is for some of what the order cost.
  large:
    tools: [issue_refund]
    require: args.cents <= 10000
    else: approval
    role: supervisor
  cap:
    tools: [issue_refund]
    require: total + args.cents <= 50000
    says: That is more than can be refunded in one chat.

promises:
  - {says: Only the customer's own order is refunded., tools: [issue_refund], always: given.user == order.customer}
  - {says: No order is refunded twice., tools: [issue_refund], always: "!(args.order_id in refunded)"}
  - {says: No refund is above the price., tools: [issue_refund], always: order.cents - args.cents >= 0}
  - {says: A large refund needs a supervisor., tools: [issue_refund], always: "'supervisor' in roles || args.cents <= 10000"}
  - {says: No refund takes money., always: "refunded.all(id, refunded[id] > 0)"}
  - {says: A chat never pays out over 500 euros., always: total <= 50000}

tests:
  - says: The customer's own order is refunded once.
    given: {user: ann}
    steps:
      - {call: find_order, args: {order_id: A}, result: {customer: ann, is_paid: true, cents: 900}}
      - {call: issue_refund, args: {order_id: A, cents: 901}, expect: within_price}
      - {call: issue_refund, args: {order_id: A, cents: 900}, expect: allowed}
      - {call: issue_refund, args: {order_id: A, cents: 900}, expect: refunds}
  - says: Nobody is refunded for another's order, or for one that is not paid.
    given: {user: ann}
    steps:
      - {call: find_order, args: {order_id: B}, result: {customer: bob, is_paid: true, cents: 900}}
      - {call: issue_refund, args: {order_id: B, cents: 5}, expect: own_order}
      - {call: find_order, args: {order_id: C}, result: {customer: ann, is_paid: false, cents: 900}}
      - {call: issue_refund, args: {order_id: C, cents: 5}, expect: refunds}
  - says: A large refund needs approval, and none goes past the cap.
    given: {user: ann}
    steps:
      - {call: find_order, args: {order_id: A}, result: {customer: ann, is_paid: true, cents: 90000}}
      - {call: issue_refund, args: {order_id: A, cents: 50001}, expect: cap}
      - {call: issue_refund, args: {order_id: A, cents: 50000}, expect: approval}
