"""Alembic's entry point. The store passes the connection, inside the transaction that it holds."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
