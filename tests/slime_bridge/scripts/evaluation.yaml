eval:
  defaults:
    max_response_len: 6
    top_p: 0.7
  datasets:
    - name: words
      path: ${oc.env:BASE}/test.jsonl
      n_samples_per_eval_prompt: 2
    - name: sums
      path: ${oc.env:BASE}/test.jsonl@[:2]
      rm_type: math
      max_response_len: 2
