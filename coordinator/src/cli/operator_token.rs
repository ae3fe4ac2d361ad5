//! The flag with which a command shows a coordinator that it comes from an operator.

use std::path::PathBuf;

use http::{HeaderMap, header::AUTHORIZATION};
use rouse_system::{BearerToken, FlagFile};

/// The flag that names a file with the coordinator's operator token.
#[derive(clap::Args)]
pub struct OperatorToken {
    /// The coordinator's operator token, for a caller that it does not trust otherwise
    #[arg(long, env = "ROUSE_OPERATOR_TOKEN_FILE", value_name = "FILE")]
    operator_token_file: Option<PathBuf>,
}

impl OperatorToken {
    /// Returns the headers that carry the token, which are empty if the flag is not given.
    pub fn headers(&self) -> anyhow::Result<HeaderMap> {
        let file = FlagFile::given("--operator-token-file", self.operator_token_file.as_ref());
        let token = file.map(BearerToken::load).transpose()?;
        Ok(token.map(|token| (AUTHORIZATION, token.header())).into_iter().collect())
    }
}
