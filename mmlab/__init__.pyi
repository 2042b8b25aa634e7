# The public face. lazy_loader reads this list, and imports a name when it is first used.
from .api.answers import triage as triage
from .api.calculate import budget as budget
from .api.calculate import budget_map as budget_map
from .api.calculate import compare as compare
from .api.calculate import cost as cost
from .api.calculate import diagnose as diagnose
from .api.calculate import newline_grid as newline_grid
from .api.calculate import tokens as tokens
from .api.calculate import worst_case as worst_case
from .api.datasets import memory as memory
from .api.datasets import scan as scan
from .api.engines import best_engine as best_engine
from .api.engines import connect as connect
from .api.engines import load as load
from .api.engines import replay as replay
from .api.engines import serve as serve
from .api.generate import classify as classify
from .api.generate import compare_ids as compare_ids
from .api.generate import measure as measure
from .api.generate import outputs as outputs
from .api.generate import sweep as sweep
from .api.show import html as html
from .api.show import plot as plot
from .api.show import table as table
from .api.show import text as text
from .api.verify import bisect as bisect
from .api.verify import matrix as matrix
from .api.verify import verify as verify
from .api.verify import verify_many as verify_many
from .core.errors import MmlabError as MmlabError
from .core.facts import sample as sample
from .generate.sweep import open_sweep as open_sweep
from .reports.report import open_report as open_report
from .reports.report import report as report
from .widgets.catalogue import explore as explore

__version__: str
