"""Declares the views of the results of generation."""

from mmlab.generate.advice import Recommendation
from mmlab.generate.engines.base import Generation
from mmlab.generate.growth import Growth
from mmlab.generate.guard import Classification, Classifications
from mmlab.generate.id_comparison import IdComparison
from mmlab.generate.outputs import Outputs
from mmlab.generate.sweep import Sweep
from mmlab.generate.triage import Triage
from mmlab.show import (
    answer_tables,
    generation,
    generation_plots,
    generation_sweep_plots,
    id_comparison,
    id_comparison_plot,
    sweep,
)
from mmlab.show.catalogue import plot_view, table_view, text_view

text_view(IdComparison)(id_comparison.comparison_blocks)
table_view(IdComparison)(answer_tables.id_comparison_table)
plot_view(IdComparison, "chances")(id_comparison_plot.plot_comparison)
text_view(Generation)(generation.generation_blocks)
table_view(Generation)(answer_tables.generation_table)
plot_view(Generation, "tokens")(generation_plots.plot_tokens)
plot_view(Generation, "similarity")(generation_plots.plot_similarity)
text_view(Sweep)(sweep.sweep_blocks)
table_view(Sweep)(answer_tables.sweep_table)
plot_view(Sweep, "grid")(generation_sweep_plots.plot_grid)
plot_view(Sweep, "rates")(generation_sweep_plots.plot_rates)
plot_view(Sweep, "heatmap")(generation_sweep_plots.plot_heatmap)
plot_view(Sweep, "price")(generation_sweep_plots.plot_price)
text_view(Triage)(generation.triage_blocks)
table_view(Triage)(answer_tables.triage_table)
text_view(Outputs)(generation.outputs_blocks)
table_view(Outputs)(answer_tables.outputs_table)
text_view(Classification)(generation.classification_blocks)
table_view(Classification)(answer_tables.classification_table)
text_view(Classifications)(generation.classifications_blocks)
table_view(Classifications)(answer_tables.classifications_table)
text_view(Recommendation)(sweep.recommendation_blocks)
text_view(Growth)(generation.growth_blocks)
table_view(Growth)(answer_tables.growth_table)
plot_view(Growth, "growth")(generation_plots.plot_growth)
