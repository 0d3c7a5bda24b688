"""sphinx-reredirects checks nothing: it writes a stub that leads nowhere, or over a live page, without a word."""

import posixpath

from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging

logger = logging.getLogger(__name__)


def check_redirects(app: Sphinx, env: BuildEnvironment) -> None:
    for old, target in app.config.redirects.items():
        new = posixpath.normpath(posixpath.join(posixpath.dirname(old), target)).removesuffix(".html")
        if old in env.found_docs:
            logger.warning("the redirect from %s would overwrite a page", old)
        if new not in env.found_docs:
            logger.warning("the redirect from %s leads to %s, which is not a page", old, new)
