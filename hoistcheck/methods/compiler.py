"""Leaving the widening to IREE: the chain stays as it is, behind a barrier on its sources."""

from hoistcheck.analysis.records import Offer
from hoistcheck.methods.base import Choice, Match, Method, Site
from hoistcheck.methods.settings import Widen
from hoistcheck.methods.sources import Sources


class LeftToCompiler(Method[None]):
    name = Widen.COMPILER
    serves_stored = True

    def match(self, site: Site) -> Match[None]:
        suits = "IREE makes it where it is read" if site.is_expansion else site.gpu_drawback
        drawback = "" if suits else "on a CPU, IREE's own fusion can be slow or widen all at once"
        return Match(Offer(self.name, suits, drawback), None)

    def emit(self, choice: Choice[None], sources: Sources) -> None:
        choice.site.read.redirect(sources.inline(choice.site.read.node))
