"""The rules written the slow, obvious way, as a check on the engines.

Nothing here shares code with the pipeline but the config's classes. Read `rows`, then `units`,
then `examples`. `awkward` makes the logs on which the engines are compared with it.
"""

import pytest

pytest.register_assert_rewrite("tests.reference.built")
