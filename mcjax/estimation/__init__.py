"""From episodes to tables: visits, importance weights and running means."""
