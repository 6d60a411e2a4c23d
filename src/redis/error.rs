use std::error::Error;
use std::fmt;
use std::sync::Arc;

use ::redis::{ErrorKind, RedisError};

/// Why Redis did not decide. It never holds a password or a key.
///
/// [`RedisLimiter::check_connection`](super::RedisLimiter::check_connection) has an example.
#[derive(Clone)]
pub struct ConnectionError {
    message: Arc<str>,
    is_outage: bool,
    is_timeout: bool,
}

impl ConnectionError {
    pub(super) fn from_outage(cause: impl fmt::Display) -> Self {
        Self { message: cause.to_string().into(), is_outage: true, is_timeout: false }
    }

    pub(super) fn from_misconfiguration(cause: impl fmt::Display) -> Self {
        Self { is_outage: false, ..Self::from_outage(cause) }
    }

    pub(super) fn from_timeout(timeout: std::time::Duration) -> Self {
        let cause = format!("Redis has not replied within the timeout of {timeout:?}");
        Self { is_timeout: true, ..Self::from_outage(cause) }
    }

    pub(super) fn from_redis(error: &RedisError) -> Self {
        let is_unavailable = matches!(
            error.code(),
            Some(
                "LOADING"
                    | "BUSY"
                    | "CLUSTERDOWN"
                    | "MASTERDOWN"
                    | "READONLY"
                    | "NOREPLICAS"
                    | "OOM"
                    | "MISCONF"
                    | "MOVED"
                    | "ASK"
                    | "TRYAGAIN"
            )
        );
        // The redis crate gives a rejected certificate no kind of its own.
        let is_rejected = error.to_string().to_lowercase().contains("certificate");
        match error.kind() {
            ErrorKind::Io if is_rejected => Self::from_misconfiguration(error),
            ErrorKind::Io | ErrorKind::ClusterConnectionNotFound => Self::from_outage(error),
            _ if is_unavailable => Self::from_outage(error),
            _ => Self::from_misconfiguration(format_args!(
                "{error} (check the password, and that the user's ACL has every command that the manual lists)"
            )),
        }
    }

    /// Whether the server is unreachable, slow or unavailable, which may pass by itself. Otherwise it has
    /// refused the credentials, the certificate or a command, and a setting must change.
    #[must_use]
    pub fn is_outage(&self) -> bool {
        self.is_outage
    }

    pub(super) fn is_timeout(&self) -> bool {
        self.is_timeout
    }
}

impl fmt::Display for ConnectionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// `?` in `main` prints this form.
impl fmt::Debug for ConnectionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Error for ConnectionError {}
