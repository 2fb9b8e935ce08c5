-- What format 2 adds to format 1.
--
-- A file of format 1 is read as if it had these tables, empty, and these columns,
-- with their defaults: see standIns. So add only tables, columns, indexes and
-- triggers here, and change no stored value.
--
-- A column of rollouts that the seal protects has no default, and is named in the
-- trigger below and in laterColumns.

-- The format that the rollout was recorded in. It is NULL for format 1.
ALTER TABLE rollouts ADD COLUMN format INTEGER;
-- JSON: what a fork of the rollout inherits.
ALTER TABLE rollouts ADD COLUMN settings TEXT;
-- 1 if the rollout failed for a neighbour's doing, and otherwise NULL.
ALTER TABLE rollouts ADD COLUMN bystander INTEGER;

-- The kind of a score's error, if it is a special one: see trace.Fault.
ALTER TABLE scores ADD COLUMN fault TEXT NOT NULL DEFAULT '';

CREATE TRIGGER rollouts_update_later BEFORE UPDATE OF format, settings, bystander ON rollouts
WHEN old.digest IS NOT NULL
BEGIN SELECT RAISE(ABORT, 'the rollout is sealed'); END;

-- Why the score is what it is.
ALTER TABLE scores ADD COLUMN note TEXT NOT NULL DEFAULT '';
