#!/bin/bash
if python3 -c "from sums import add; assert add(2, 3) == 5"; then reward=1; else reward=0; fi
echo "$reward" > /logs/verifier/reward.txt
