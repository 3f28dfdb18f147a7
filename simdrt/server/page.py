"""The page at `/`: the files in `static`, and what a browser may do with them."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

FOLDER = Path(__file__).with_name("static")

# Not from `mimetypes`: Windows's registry can call a script text, and a browser then refuses it.
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}

# The page never parses a model's text as HTML. If it did, this would keep that text inert too.
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",  # a user's pictures, which no request fetches
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # so that `innerHTML` throws
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # a link's host name could carry a chat's text to its DNS
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # or an upgrade could leave old modules beside new ones
}


def _route(file: Path) -> Route:
    """A route for each file, so that no part of a request becomes a path."""

    async def endpoint(_: Request) -> Response:
        return Response(file.read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES[file.suffix])

    return Route("/" if file.name == "index.html" else f"/static/{file.name}", endpoint)


ROUTES = [_route(file) for file in sorted(FOLDER.iterdir()) if file.suffix in MEDIA_TYPES]
PATHS = frozenset(route.path for route in ROUTES)
