"""Where things are in the checkout."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
MCP_SHOP = Path(__file__).with_name("mcp_shop.py")
