"""The refund service's agent, so that a supervisor can decide in the console.

    turnstate console --agent examples/refund_console.py:agent

Run it in the same folder as the service, and with the same environment variables.
"""

from refund_service import create_agent, default_shop

agent = create_agent(default_shop())
