"""Create the tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "datasets",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("owner", sa.String, nullable=False),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("upload_sha256", sa.String, nullable=False),
        sa.Column("status", sa.String, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("workers_lost", sa.Integer, nullable=False),
        sa.Column("uploaded_at", sa.Double, nullable=False),
        sa.Column("progress", sa.JSON),
        sa.Column("folder", sa.String),
        sa.Column("summary", sa.JSON),
        sa.Column("error", sa.JSON),
        sa.Column("stored_bytes", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("shared", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Index("datasets_by_owner", "owner", "name"),
    )
    op.create_table(
        "sweeps",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("owner", sa.String, nullable=False),
        sa.Column("idempotency_key", sa.String),
        sa.Column("request_sha256", sa.String, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("spec", sa.JSON, nullable=False),
        sa.Column("dataset_name", sa.String, nullable=False),
        sa.Column("metric", sa.String, nullable=False),
        sa.UniqueConstraint("owner", "idempotency_key", name="sweeps_idempotency"),
    )
    op.create_table(
        "jobs",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("owner", sa.String, nullable=False),
        sa.Column("idempotency_key", sa.String),
        sa.Column("request_sha256", sa.String),
        sa.Column("type", sa.String, nullable=False),
        sa.Column("priority", sa.Integer, nullable=False),
        sa.Column("status", sa.String, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("turn", sa.Integer, nullable=False, server_default="1"),
        sa.Column("worker_id", sa.String),
        sa.Column("last_event", sa.Integer, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("queued_at", sa.Double, nullable=False),
        sa.Column("started_at", sa.Double),
        sa.Column("finished_at", sa.Double),
        sa.Column("spec", sa.JSON, nullable=False),
        sa.Column("blocks", sa.JSON, nullable=False),
        sa.Column("progress", sa.JSON, nullable=False),
        sa.Column("result", sa.JSON),
        sa.Column("error", sa.JSON),
        sa.Column("model_file", sa.String),
        sa.Column("checkpoint_file", sa.String),
        sa.Column("stored_bytes", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("dataset_name", sa.String, nullable=False),
        sa.Column("image", sa.JSON, nullable=False),
        sa.Column("dataset_id", sa.String, sa.ForeignKey("datasets.id", ondelete="SET NULL")),
        sa.Column("parent_id", sa.String, sa.ForeignKey("jobs.id", ondelete="SET NULL")),
        sa.Column("small", sa.Boolean, nullable=False),
        sa.Column("sweep_id", sa.String, sa.ForeignKey("sweeps.id")),
        sa.Column("setting", sa.Integer),
        sa.Column("seed", sa.BigInteger, nullable=False),
        sa.Index("jobs_by_sweep", "sweep_id", "id"),
        sa.Index("jobs_tally", "sweep_id", "status", "type", "started_at", "finished_at"),
        sa.Index("jobs_by_dataset", "dataset_id"),
        sa.Index("jobs_by_parent", "parent_id"),
        sa.UniqueConstraint("owner", "idempotency_key", name="jobs_idempotency"),
        sa.Index("jobs_by_status", "status", "id", "sweep_id"),
        sa.Index("jobs_by_owner", "owner", "id", "status", "stored_bytes", "sweep_id"),
        sa.Index("jobs_in_line", "status", "owner", "type", "priority", "queued_at"),
    )
    op.create_table(
        "events",
        sa.Column(
            "job_id", sa.String, sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("epoch", sa.Integer),
        sa.Column("data", sa.Text, nullable=False),
        sa.UniqueConstraint("job_id", "epoch", name="events_epoch_once"),
    )
    op.create_table(
        "reports",
        sa.Column(
            "job_id", sa.String, sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("data", sa.Text, nullable=False),
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("type", sa.String, nullable=False),
        sa.Column("status", sa.String, nullable=False),
        sa.Column("device", sa.String),
        sa.Column("host", sa.String),
        sa.Column("pid", sa.Integer),
        sa.Column("problem", sa.Text),
        sa.Column("heartbeat_at", sa.Double, nullable=False),
    )
    op.create_table(
        "tokens",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("sha256", sa.String, nullable=False, unique=True),
        sa.Column("owner", sa.String, nullable=False),
        sa.Column("admin", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
    )
    op.create_table(
        "installation",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("has_store", sa.Boolean, nullable=False),
    )
