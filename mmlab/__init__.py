"""mmlab: what will vLLM do with this vision-language request, and why?"""

import sys

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _show_results_in_ipython() -> None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return
    result, formatter = "mmlab.core.result.Result", shell.display_formatter
    formatter.formatters["text/html"].for_type(result, lambda value: __getattr__("html")(value))
    # IPython's pretty-printer prefers a subclass's __repr__, so the text goes in as a bundle.
    formatter.mimebundle_formatter.for_type(
        result, lambda value: {"text/plain": __getattr__("text")(value)}
    )


_show_results_in_ipython()
