"""The version of reasoning-gym whose scorers have been read, and which of its tasks may be used.

To move the pin, read every `score_answer` again with all that it calls, update this file and `scorers.py`, and run the
slow tests in tests/environments.
"""

import difflib
import sys
from importlib import metadata

VERSION = "0.1.25"

TASKS = frozenset(
    """
    ab acre advanced_geometry aiw arc_1d arc_agi base_conversion basic_arithmetic bf binary_alternation binary_matrix
    bitwise_arithmetic boxnet caesar_cipher calendar_arithmetic chain_sum circuit_logic coin_flip color_cube_rotation
    complex_arithmetic count_bits count_primes countdown course_schedule cryptarithm decimal_arithmetic
    decimal_chain_sum dice emoji_mystery family_relationships figlet_font fraction_simplification futoshiki
    game_of_life game_of_life_halting gcd graph_color group_anagrams gsm_symbolic intermediate_integration
    isomorphic_strings jugs kakurasu knight_swap knights_knaves largest_island lcm leg_counting letter_counting
    letter_jumble list_functions mahjong_puzzle manipulate_matrix maze mini_sudoku modulo_grid n_queens needle_haystack
    number_filtering number_format number_sequence number_sorting palindrome_generation palindrome_partitioning
    path_star polynomial_equations polynomial_multiplication pool_matrix power_function prime_factorization products
    propositional_logic puzzle24 quantum_lock ransom_note rearc rectangle_count rotate_matrix rotten_oranges
    rubiks_cube rush_hour self_reference sentence_reordering shortest_path simple_equations simple_geometry
    simple_integration sokoban spell_backward spiral_matrix string_insertion string_manipulation string_splitting
    string_synthesis sudoku survo syllogism time_intervals tower_of_hanoi tsumego word_ladder word_sequence_reversal
    word_sorting zebra_puzzles
    """.split()  # noqa: SIM905
)

REFUSED = {
    "codeio": "it makes its items by running thousands of programs that a model wrote. Choose another task",
    "composite": "it hides the tasks that it mixes. List them instead, as in [gym:gcd,gym:lcm]",
}


def task_problem(name: str) -> str | None:
    """Why the task cannot be used here, if it cannot. This does not import the package."""
    if name in REFUSED:
        return f"{name} is refused, because {REFUSED[name]}."
    if name not in TASKS:
        close = difflib.get_close_matches(name, TASKS, 3)
        hint = f"Did you mean {' or '.join(close)}?" if close else f"Use one of: {', '.join(sorted(TASKS))}."
        return f'reasoning-gym {VERSION} has no task "{name}". {hint}'
    install = f"Run: {sys.executable} -m pip install reasoning-gym=={VERSION}"
    try:
        installed = metadata.version("reasoning-gym")  # Its own `__version__` is out of date.
    except metadata.PackageNotFoundError:
        return f"this needs reasoning-gym, which is missing. {install}"
    if installed != VERSION:
        return f"reasoning-gym {installed} is installed, and only {VERSION} is known to score replies safely. {install}"
    return None
