# Frozen MiniLM on Banking77 in 7 tasks and CLINC150 in 10, under three classifiers; no training.
name: text-frozen
model: hf/sentence-transformers/all-MiniLM-L6-v2
method: simplecil
evaluation: {classifiers: [head, nmc, {name: ridge, fit_on: stored}]}
variants:
  banking77: {data: banking77, scenario: {tasks: 7}}
  clinc150: {data: clinc150, scenario: {tasks: 10}}
