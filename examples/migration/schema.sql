-- A migration runs at each wake, so it has to do no harm the second time.
CREATE TABLE IF NOT EXISTS visits (number serial PRIMARY KEY, at timestamptz DEFAULT now());
