# A model learns to call a Python function for products that it cannot work out itself.
#
#   miles train examples/python_tools/recipe.yaml
defaults:
  - quickstart
  - _self_
run:
  steps: 8
data:
  path: products.csv
  chat_template_args:
    # The quick start's model knows no tools, so this template lists them and shows one call.
    # A model such as Qwen3 needs none of it.
    chat_template: |-
      {%- if tools %}<|im_start|>system
      You can call these tools: {{ tools | map(attribute='function') | list | tojson }}<|im_end|>
      <|im_start|>user
      What is 31 times 205?<|im_end|>
      <|im_start|>assistant
      <tool_call>{"name": "multiply", "arguments": {"a": 31, "b": 205}}</tool_call><|im_end|>
      <|im_start|>tool
      6355<|im_end|>
      <|im_start|>assistant
      It is 6355.<|im_end|>
      {% endif %}
      {%- for message in messages %}<|im_start|>{{ message.role }}
      {{ message.content }}
      {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
      {% endfor %}
      {%- if add_generation_prompt %}<|im_start|>assistant
      {% endif %}
rollout:
  tools: [tools.py:multiply]
  max_turns: 2
  max_new_tokens: 48
eval:
  path: null
  holdout: 32
