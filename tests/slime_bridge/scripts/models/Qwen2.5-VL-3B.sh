source "$HERE/models/Qwen2.5-3B.sh"
