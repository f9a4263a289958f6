CREATE TABLE users (
    name       text PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT now(),
    created_by text,  -- null for the master key
    disabled   boolean NOT NULL DEFAULT false
);

CREATE TABLE admin_tokens (
    id         text PRIMARY KEY,
    digest     bytea NOT NULL UNIQUE CHECK (length(digest) = 32),
    person     text NOT NULL REFERENCES users,
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE INDEX admin_tokens_by_person ON admin_tokens (person);

CREATE TABLE role_bindings (
    person     text NOT NULL REFERENCES users,
    role       text NOT NULL,
    account    text NOT NULL,  -- named as in api_keys, or empty for a role without a scope
    provenance text NOT NULL,
    PRIMARY KEY (person, role, account)
);

-- What the API has said of an account. It has a parent and a name here only if the API made it.
CREATE TABLE accounts (
    reference   text PRIMARY KEY,
    name        text,
    parent      text,
    disabled_by text,  -- proxy_admin or org_admin
    models      text[] NOT NULL DEFAULT '{}',
    cidrs       text[] NOT NULL DEFAULT '{}',
    -- How high the admin stood who set each list: 0 for a proxy admin, 1 for an organisation's, and so on.
    models_rank integer NOT NULL DEFAULT 0,
    cidrs_rank  integer NOT NULL DEFAULT 0
);

ALTER TABLE api_keys
    ADD COLUMN expires_at          timestamptz,
    ADD COLUMN last_used_at        timestamptz,
    ADD COLUMN models              text[] NOT NULL DEFAULT '{}',
    ADD COLUMN tags                text[] NOT NULL DEFAULT '{}',
    ADD COLUMN cidrs               text[] NOT NULL DEFAULT '{}',
    ADD COLUMN front_end           boolean NOT NULL DEFAULT false,
    ADD COLUMN needs_association   boolean NOT NULL DEFAULT false,  -- its person's, in its organisation
    ADD COLUMN previous_digest     bytea UNIQUE,
    ADD COLUMN previous_expires_at timestamptz,  -- null while the new secret is on its way to Vault
    ADD COLUMN rotated_at          timestamptz,
    ADD COLUMN rotate_every        double precision,  -- seconds
    ADD COLUMN rotate_grace        double precision,
    ADD COLUMN rotate_target       text;

CREATE UNIQUE INDEX one_key_for_a_vault_field ON api_keys (rotate_target) WHERE revoked_at IS NULL;
CREATE INDEX api_keys_with_networks ON api_keys (id) WHERE cidrs <> '{}';

ALTER TABLE usage_series
    ADD COLUMN lab  text,
    ADD COLUMN tags text[] NOT NULL DEFAULT '{}';
