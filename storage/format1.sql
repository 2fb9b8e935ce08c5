-- A process that has rollouts open. It lives for as long as it holds the lock on
-- the file STORE-owner-ID.
CREATE TABLE owners (id TEXT PRIMARY KEY, pid INTEGER NOT NULL);

CREATE TABLE runs (id TEXT PRIMARY KEY, started INTEGER NOT NULL, settings TEXT);

-- Large values that repeat, compressed, under the SHA-256 of the value.
CREATE TABLE blobs (n INTEGER PRIMARY KEY, hash BLOB NOT NULL UNIQUE, data BLOB NOT NULL);

-- Times are Unix nanoseconds. A rollout is sealed once it has a digest.
CREATE TABLE rollouts (
	n                 INTEGER PRIMARY KEY,
	id                TEXT NOT NULL UNIQUE,
	run               TEXT NOT NULL,
	task_id           TEXT NOT NULL,
	group_id          TEXT NOT NULL,
	harness           TEXT NOT NULL,
	model             TEXT NOT NULL,
	started           INTEGER NOT NULL,
	status            TEXT NOT NULL DEFAULT 'open',
	reward            REAL, -- derived from the ending and the scores, kept for filters
	last_score        INTEGER, -- the scores.n that reward is derived up to
	turns             INTEGER NOT NULL DEFAULT 0,
	prompt_tokens     INTEGER NOT NULL DEFAULT 0,
	completion_tokens INTEGER NOT NULL DEFAULT 0,
	cached_tokens     INTEGER NOT NULL DEFAULT 0,
	reasoning_tokens  INTEGER NOT NULL DEFAULT 0,
	model_version     TEXT NOT NULL DEFAULT '',
	interventions     TEXT, -- JSON: count by interceptor
	ended             INTEGER,
	digest            BLOB,
	owner             TEXT,
	cause             TEXT NOT NULL DEFAULT '',
	fixed_reward      REAL,
	forked_from       TEXT,
	forked_turn       INTEGER,
	reason            TEXT NOT NULL DEFAULT '',
	metrics           TEXT, -- JSON
	metadata          TEXT, -- JSON
	task              TEXT, -- JSON, unless it is large: then task_blob is its hash
	task_blob         BLOB
);
CREATE INDEX rollouts_by_start ON rollouts (started);
CREATE INDEX rollouts_by_run ON rollouts (run, started, status, reward);
CREATE INDEX rollouts_by_group ON rollouts (group_id);
CREATE INDEX rollouts_by_owner ON rollouts (owner) WHERE owner IS NOT NULL;

-- A rollout's log: each row holds the nodes, ledger entries, model calls and
-- receipts of one commit.
CREATE TABLE records (n INTEGER PRIMARY KEY, rollout INTEGER NOT NULL REFERENCES rollouts, data BLOB NOT NULL);
CREATE INDEX records_by_rollout ON records (rollout);

CREATE TABLE scores (
	n       INTEGER PRIMARY KEY,
	rollout INTEGER NOT NULL REFERENCES rollouts,
	name    TEXT NOT NULL,
	value   REAL NOT NULL,
	weight  REAL NOT NULL,
	error   TEXT NOT NULL,
	added   INTEGER NOT NULL, -- rises strictly within a rollout; a merge knows a score by it
	reward  REAL -- the rollout's reward once this score was added
);
CREATE INDEX scores_by_rollout ON scores (rollout);

-- REPLACE deletes rows without firing delete triggers, so the insert triggers
-- refuse a key that is taken, and no key may be updated. Where SQLite is left to
-- choose n, they see it as -1, which no row has.
CREATE TRIGGER rollouts_insert BEFORE INSERT ON rollouts
WHEN EXISTS (SELECT 1 FROM rollouts WHERE n = new.n) OR EXISTS (SELECT 1 FROM rollouts WHERE id = new.id)
BEGIN SELECT RAISE(ABORT, 'a rollout with this ID exists'); END;

CREATE TRIGGER rollouts_update BEFORE UPDATE OF
	id, run, task_id, group_id, harness, model, started, status, turns, prompt_tokens, completion_tokens,
	cached_tokens, reasoning_tokens, model_version, interventions, ended, digest, owner, cause, fixed_reward,
	forked_from, forked_turn, reason, metrics, metadata, task, task_blob ON rollouts
WHEN old.digest IS NOT NULL
BEGIN SELECT RAISE(ABORT, 'the rollout is sealed'); END;

CREATE TRIGGER rollouts_update_key BEFORE UPDATE ON rollouts
WHEN new.n != old.n OR new.id != old.id
BEGIN SELECT RAISE(ABORT, 'a rollout keeps its ID'); END;

CREATE TRIGGER rollouts_update_reward BEFORE UPDATE OF reward, last_score ON rollouts
WHEN old.digest IS NOT NULL AND NOT EXISTS (
	SELECT 1 FROM scores
	WHERE n = new.last_score AND n > coalesce(old.last_score, 0) AND rollout = old.n AND reward IS new.reward)
BEGIN SELECT RAISE(ABORT, 'the rollout is sealed: only a new score changes its reward'); END;

CREATE TRIGGER rollouts_delete BEFORE DELETE ON rollouts
BEGIN SELECT RAISE(ABORT, 'a rollout is never deleted, open or sealed'); END;

CREATE TRIGGER records_insert BEFORE INSERT ON records
WHEN NOT EXISTS (SELECT 1 FROM rollouts WHERE n = new.rollout AND digest IS NULL)
	OR EXISTS (SELECT 1 FROM records WHERE n = new.n)
BEGIN SELECT RAISE(ABORT, 'the rollout is sealed'); END;
CREATE TRIGGER records_update BEFORE UPDATE ON records
BEGIN SELECT RAISE(ABORT, 'records are sealed once written'); END;
CREATE TRIGGER records_delete BEFORE DELETE ON records
BEGIN SELECT RAISE(ABORT, 'records are sealed once written'); END;

CREATE TRIGGER blobs_insert BEFORE INSERT ON blobs
WHEN EXISTS (SELECT 1 FROM blobs WHERE n = new.n) OR EXISTS (SELECT 1 FROM blobs WHERE hash = new.hash)
BEGIN SELECT RAISE(ABORT, 'blobs are sealed once written'); END;
CREATE TRIGGER blobs_update BEFORE UPDATE ON blobs
BEGIN SELECT RAISE(ABORT, 'blobs are sealed once written'); END;
CREATE TRIGGER blobs_delete BEFORE DELETE ON blobs
BEGIN SELECT RAISE(ABORT, 'blobs are sealed once written'); END;

CREATE TRIGGER scores_insert BEFORE INSERT ON scores
WHEN EXISTS (SELECT 1 FROM scores WHERE n = new.n)
BEGIN SELECT RAISE(ABORT, 'scores are append-only'); END;
CREATE TRIGGER scores_update BEFORE UPDATE ON scores
BEGIN SELECT RAISE(ABORT, 'scores are append-only'); END;
CREATE TRIGGER scores_delete BEFORE DELETE ON scores
BEGIN SELECT RAISE(ABORT, 'scores are append-only'); END;
