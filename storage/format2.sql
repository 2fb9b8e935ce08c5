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
-- The ID of the rollout that this one continues, or NULL.
ALTER TABLE rollouts ADD COLUMN resumed_from TEXT;

-- The kind of a score's error, if it is a special one: see trace.Fault.
ALTER TABLE scores ADD COLUMN fault TEXT NOT NULL DEFAULT '';

CREATE TRIGGER rollouts_update_later BEFORE UPDATE OF format, settings, bystander, resumed_from ON rollouts
WHEN old.digest IS NOT NULL
BEGIN SELECT RAISE(ABORT, 'the rollout is sealed'); END;

-- Why the score is what it is.
ALTER TABLE scores ADD COLUMN note TEXT NOT NULL DEFAULT '';
-- The agent whose reward it counts toward, if it is not the rollout's.
ALTER TABLE scores ADD COLUMN agent TEXT NOT NULL DEFAULT '';

-- All that is left of a rollout that was pruned. n is the one that it had in rollouts.
CREATE TABLE tombstones (
	n            INTEGER PRIMARY KEY,
	id           TEXT NOT NULL UNIQUE,
	digest       BLOB NOT NULL,
	run          TEXT NOT NULL,
	task_id      TEXT NOT NULL,
	group_id     TEXT NOT NULL,
	started      INTEGER NOT NULL,
	status       TEXT NOT NULL,
	cause        TEXT NOT NULL,
	bystander    INTEGER,
	fixed_reward REAL,
	reward       REAL,
	forked_from  TEXT,
	forked_turn  INTEGER,
	resumed_from TEXT,
	task_hash    INTEGER NOT NULL,
	seeds        TEXT, -- JSON: its settings, less all but the seeds and the conditions
	turns        INTEGER,
	model_version TEXT,
	agent_rewards TEXT -- JSON
);
CREATE INDEX tombstones_by_run ON tombstones (run);
CREATE INDEX tombstones_by_group ON tombstones (group_id);
CREATE INDEX tombstones_by_parent ON tombstones (forked_from) WHERE forked_from IS NOT NULL;
CREATE INDEX tombstones_by_predecessor ON tombstones (resumed_from) WHERE resumed_from IS NOT NULL;
CREATE INDEX rollouts_by_predecessor ON rollouts (resumed_from) WHERE resumed_from IS NOT NULL;
CREATE INDEX rollouts_by_parent ON rollouts (forked_from) WHERE forked_from IS NOT NULL;

-- The blobs that each rollout refers to. Format 1 did not record them, so a prune first
-- reads each rollout of that format, and then lists it in uses_found.
CREATE TABLE uses (rollout INTEGER NOT NULL, blob INTEGER NOT NULL, PRIMARY KEY (rollout, blob)) WITHOUT ROWID;
CREATE INDEX uses_by_blob ON uses (blob);
CREATE TABLE uses_found (rollout INTEGER PRIMARY KEY);

-- A tombstone is that of a sealed rollout, or comes from a merge. It never changes.
CREATE TRIGGER tombstones_insert BEFORE INSERT ON tombstones
WHEN EXISTS (SELECT 1 FROM tombstones WHERE n = new.n) OR EXISTS (SELECT 1 FROM tombstones WHERE id = new.id)
	OR EXISTS (SELECT 1 FROM rollouts WHERE (n = new.n OR id = new.id)
		AND NOT (n = new.n AND id = new.id AND digest IS new.digest AND reward IS new.reward))
BEGIN SELECT RAISE(ABORT, 'a tombstone must be that of a sealed rollout'); END;
CREATE TRIGGER tombstones_update BEFORE UPDATE ON tombstones
BEGIN SELECT RAISE(ABORT, 'tombstones are sealed once written'); END;
CREATE TRIGGER tombstones_delete BEFORE DELETE ON tombstones
BEGIN SELECT RAISE(ABORT, 'tombstones are sealed once written'); END;

CREATE TRIGGER rollouts_insert_pruned BEFORE INSERT ON rollouts
WHEN EXISTS (SELECT 1 FROM tombstones WHERE n = new.n) OR EXISTS (SELECT 1 FROM tombstones WHERE id = new.id)
BEGIN SELECT RAISE(ABORT, 'a rollout with this ID was pruned'); END;

-- Only what has a tombstone may be deleted.
DROP TRIGGER rollouts_delete;
CREATE TRIGGER rollouts_delete BEFORE DELETE ON rollouts
WHEN NOT EXISTS (SELECT 1 FROM tombstones WHERE n = old.n)
BEGIN SELECT RAISE(ABORT, 'a rollout is never deleted, open or sealed, but by interpose prune'); END;

DROP TRIGGER records_delete;
CREATE TRIGGER records_delete BEFORE DELETE ON records
WHEN NOT EXISTS (SELECT 1 FROM tombstones WHERE n = old.rollout)
BEGIN SELECT RAISE(ABORT, 'records are sealed once written'); END;

DROP TRIGGER scores_delete;
CREATE TRIGGER scores_delete BEFORE DELETE ON scores
WHEN NOT EXISTS (SELECT 1 FROM tombstones WHERE n = old.rollout)
BEGIN SELECT RAISE(ABORT, 'scores are append-only'); END;

DROP TRIGGER blobs_delete;
CREATE TRIGGER blobs_delete BEFORE DELETE ON blobs
WHEN NOT EXISTS (SELECT 1 FROM uses WHERE blob = old.n)
	OR EXISTS (SELECT 1 FROM uses WHERE blob = old.n AND rollout NOT IN (SELECT n FROM tombstones))
BEGIN SELECT RAISE(ABORT, 'blobs are sealed once written'); END;

CREATE TRIGGER uses_update BEFORE UPDATE ON uses
BEGIN SELECT RAISE(ABORT, 'uses are sealed once written'); END;
CREATE TRIGGER uses_delete BEFORE DELETE ON uses
WHEN NOT EXISTS (SELECT 1 FROM tombstones WHERE n = old.rollout)
BEGIN SELECT RAISE(ABORT, 'uses are sealed once written'); END;
