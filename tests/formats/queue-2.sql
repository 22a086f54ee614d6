BEGIN TRANSACTION;
CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        task TEXT NOT NULL,
        name TEXT NOT NULL,
        state TEXT NOT NULL DEFAULT 'queued',
        done REAL NOT NULL DEFAULT 0,
        loss REAL NOT NULL DEFAULT 0,
        model TEXT NOT NULL DEFAULT '',
        error TEXT NOT NULL DEFAULT '',
        submitted_at REAL NOT NULL,
        crashes INTEGER NOT NULL DEFAULT 0,
        plan TEXT NOT NULL
    );
INSERT INTO "jobs" VALUES(1,'tag','m','succeeded',0.0,0.0,'m@1','',1.79887781988704609868e+09,0,'{"upload":"","train":"train.txt","dev":"","recipe":{"epochs":2},"base":"","promote":true,"key":"a"}');
INSERT INTO "jobs" VALUES(2,'tag','m','queued',0.0,0.0,'','',1.79887781988739204404e+09,0,'{"upload":"","train":"train.txt","dev":"","recipe":{"epochs":2},"base":"","promote":true,"key":"b"}');
CREATE TABLE messages (job INTEGER NOT NULL REFERENCES jobs, text TEXT NOT NULL);
INSERT INTO "messages" VALUES(1,'epoch 1');
CREATE TABLE points (
        job INTEGER NOT NULL REFERENCES jobs,
        curve TEXT NOT NULL,
        place INTEGER NOT NULL,
        done REAL NOT NULL,
        value REAL NOT NULL,
        PRIMARY KEY (job, curve, place)
    );
INSERT INTO "points" VALUES(1,'score',500,1.0,90.0);
CREATE INDEX by_state ON jobs (state);
CREATE INDEX by_job ON messages (job);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',2);
COMMIT;
PRAGMA user_version = 2;
