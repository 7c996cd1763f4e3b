"""Model evaluation: prompts, scoring, steering, ablation and autointerp.

`prompt_builder`, `evaluation`, `steer` and `explain` each define one public function. The CLI
reads their signatures at start-up, so they import the other modules lazily.
"""
