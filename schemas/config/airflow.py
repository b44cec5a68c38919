"""How the Airflow DAGs run. Nothing here changes an example."""

from typing import Literal

from pydantic import Field

from ctxunits.schemas.config.base import DAY, HOUR, MINUTE, Duration, Section
from ctxunits.schemas.config.sources import Text


class Airflow(Section):
    """The settings of the DAGs that `ctxunits.dags.airflow_dags` returns."""

    engine: Literal["local", "spark"] = "local"
    """Whether units are built and packed inside the task, or through `spark_submit`."""
    spark_submit: tuple[Text, ...] = Field(default=("spark-submit",), min_length=1, exclude=True)
    """The command and its options, such as [spark-submit, --master, yarn]. No run keeps them."""
    settle: Duration = HOUR
    """How long after midnight the logs of the day before are first looked for."""
    wait: Duration = 12 * HOUR
    """How long a run waits for its logs before it fails."""
    poll: Duration = Field(default=5 * MINUTE, gt=0, le=DAY)
    """How often it looks for them."""
    retries: int = Field(default=2, ge=0)
    """How often a failed task is tried again, unless that could only repeat its error."""
    retry_delay: Duration = 5 * MINUTE
    """The pause before each of those tries."""
    report_url: str | None = None
    """Where people reach the lake's `reports` folder, for the link in a failure's message."""
    train_queue: str | None = None
    """The queue of the workers that train. By default, Airflow's own default."""
    runs: str = "runs"
    """The folder of training runs, on those workers, relative to the config file."""
    maintenance: str = "0 12 * * 0"
    """When to run `compact` and `clean`, as a cron expression in the pipeline's time zone."""
