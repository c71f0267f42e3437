"""From run folders to a report. The files build on one another in this order:

runs.py       reads runs, and each run's result on an evaluation
arms.py       sorts runs into groups and arms
verdicts.py   pairs each arm with the baseline, and gives the verdicts
render.py     defines `Report`, and writes it as HTML, Markdown, CSV or JSON
sections.py   turns differences into tables, sentences and caveats
figures.py    draws them
primary.py, tuning.py, seeds.py, scaling.py and diagnostics.py
              each add one topic: its tables, figures and JSON
compare.py    assembles the report of `trapezia compare`

tracking.py and aperture.py assemble the two other kinds of report from the same parts.
"""
