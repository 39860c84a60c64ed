name: consent
confirm:
  issue_refund: "'Refund ' + string(args.cents) + ' cents to *your* card.'"
rules:
  large: {tools: [issue_refund], require: args.cents <= 1000, else: approval, role: supervisor, within: 24h}
  huge: {tools: [issue_refund], require: args.cents <= 2000, else: approval, role: head office}
