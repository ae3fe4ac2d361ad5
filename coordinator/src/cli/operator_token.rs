//! The operator's token on the command line: the flag that names it, and the one that `rouse run` makes
//! for itself.

use std::path::{Path, PathBuf};

use anyhow::Context;
use http::{HeaderMap, header::AUTHORIZATION};
use rouse_system::{BearerToken, FlagFile, HostPort, state, tls};

use crate::run::{RunInfo, TOKEN_FILE};

/// The flag that names a file with the coordinator's operator token.
#[derive(clap::Args)]
pub struct OperatorToken {
    /// A file with the coordinator's operator token. That of your own `rouse run` is found by itself
    #[arg(long, env = "ROUSE_OPERATOR_TOKEN_FILE", value_name = "FILE")]
    operator_token_file: Option<PathBuf>,
}

impl OperatorToken {
    /// Returns the token in the flag's file. Without the flag, it returns that of this user's
    /// `rouse run` at the admin port `admin`, if there is such a run.
    pub fn load(&self, admin: Option<&HostPort>) -> anyhow::Result<Option<BearerToken>> {
        let load = |file: Option<&PathBuf>| {
            FlagFile::given("--operator-token-file", file).map(BearerToken::load)
        };
        if let Some(given) = load(self.operator_token_file.as_ref()) {
            return given.map(Some);
        }
        // A run's own file can be out of reach, and most of what a command shows needs no token.
        let found = admin.and_then(RunInfo::token_file_at);
        Ok(load(found.as_ref()).and_then(Result::ok))
    }

    /// Returns the headers that carry the token that [`Self::load`] finds, which may be none.
    pub fn headers(&self, admin: Option<&HostPort>) -> anyhow::Result<HeaderMap> {
        Ok(self.load(admin)?.map(|token| (AUTHORIZATION, token.header())).into_iter().collect())
    }
}

/// Writes a new token to a file in the state folder, and returns the file's path and the token. Each
/// run makes its own, so an old link that somebody has kept or shared is worth nothing.
pub fn make_token(folder: &Path) -> anyhow::Result<(PathBuf, String)> {
    let token = format!("{:032x}", u128::from_le_bytes(tls::random_bytes()?));
    let path = folder.join(TOKEN_FILE);
    state::replace(&path, &token).with_context(|| format!("cannot write {}", path.display()))?;
    Ok((path, token))
}
