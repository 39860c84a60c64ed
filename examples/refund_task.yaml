# yaml-language-server: $schema=../machines/schema.json
name: refund
doc: No money goes out before the customer has proved who they are.
initial: unverified
tools: [find_order]

states:
  unverified: {tools: [verify_customer]}
  verified: {tools: [issue_refund]}
  refunded: {accepting: true}

transitions:
  - {source: unverified, trigger: verify_customer, conditions: result.verified, dest: verified}
  - {source: verified, trigger: issue_refund, dest: refunded}

promises:
  - {says: Only a verified customer is refunded., dest: refunded, needs: verified}
