"""An agent behind a web page."""

from turnstate.errors import needs_extra

with needs_extra("ui", "turnstate.ui"):
    from turnstate.ui.endpoints.ag_ui import ag_ui
    from turnstate.ui.endpoints.settings import EndpointSettings
    from turnstate.ui.endpoints.vercel import vercel

__all__ = ["EndpointSettings", "ag_ui", "vercel"]
