//! The public handle of a server: where it is, its timeout, and what decides without it.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ::redis::aio::ConnectionLike;

use super::connection::{CredentialsCallback, Target, UrlTarget};
use super::error::ConnectionError;
use super::queued::CallSettings;
use super::router::Router;
use super::url::ServerUrl;
use crate::error::ConfigError;

/// Longer than any call should wait, and far from overflow.
const MAX_TIMEOUT: Duration = Duration::from_secs(86_400);

/// What decides while Redis does not answer.
///
/// ```
/// use atomic_limiter::redis::{Fallback, Server};
///
/// let server = Server::from_url("redis://127.0.0.1")?.with_fallback(Fallback::RefuseAll);
/// # Ok::<(), atomic_limiter::ConfigError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fallback {
    /// The same policy, in this process alone, from the last state that it saw for the key.
    #[default]
    InProcess,
    /// Everything that could ever fit is granted.
    GrantAll,
    /// Everything is refused, with the advice to retry in a second.
    RefuseAll,
}

/// Redis or Valkey, with a timeout and a [`Fallback`]. Clones share the connections and the
/// knowledge of an outage.
///
/// Any of the `redis` crate's async connections converts into one too. Prefer a URL, since only then
/// can a connection that has stopped working be replaced.
///
/// ```
/// use atomic_limiter::redis::Server;
/// use std::time::Duration;
///
/// let server = Server::from_url("redis+sentinel://10.0.0.1:26379,10.0.0.2:26379/main")?
///     .with_timeout(Duration::from_millis(50))
///     .with_prefix("billing");
/// assert!(!server.with_fallback(atomic_limiter::redis::Fallback::GrantAll).is_degraded());
/// # Ok::<(), atomic_limiter::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Server {
    pub(super) router: Arc<Router>,
    pub(super) settings: Arc<CallSettings>,
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> From<C> for Server {
    fn from(connection: C) -> Self {
        Self::new(Target::Given(Arc::new(connection), OnceLock::new()))
    }
}

impl Server {
    fn new(target: Target) -> Self {
        let settings = CallSettings {
            timeout: Duration::from_millis(250),
            service_prefix: String::new(),
            fallback: Fallback::default(),
        };
        Self { router: Router::new(target), settings: Arc::new(settings) }
    }

    fn from_target_url(
        url: &str,
        get_credentials: Option<CredentialsCallback>,
    ) -> Result<Self, ConfigError> {
        let url = ServerUrl::parse_url(url.trim())
            .map_err(|cause| ConfigError::new("Redis URL", cause))?;
        Ok(Self::new(Target::Url(Arc::new(UrlTarget {
            url,
            get_credentials,
            next_seed: 0.into(),
        }))))
    }

    /// A single node, a cluster or a Sentinel service, connected on first use and again whenever
    /// needed. The [module's page](super) lists the forms of the URL.
    ///
    /// # Errors
    /// If the URL is not valid. The message does not repeat it, since it may hold a password.
    pub fn from_url(url: &str) -> Result<Self, ConfigError> {
        Self::from_target_url(url, None)
    }

    /// As [`from_url`](Self::from_url), for a password that changes. `get_credentials` returns the user's name
    /// and the password for each new connection. It runs on the connections' thread, so it must not block,
    /// and its time counts towards the timeout.
    ///
    /// ```
    /// use atomic_limiter::redis::Server;
    ///
    /// let server = Server::from_url_with_credentials("rediss://cache.example.com", || async {
    ///     std::env::var("REDIS_TOKEN").map(|token| ("limiter".to_owned(), token))
    /// })?;
    /// # Ok::<(), atomic_limiter::ConfigError>(())
    /// ```
    ///
    /// # Errors
    /// As [`from_url`](Self::from_url).
    pub fn from_url_with_credentials<F, E: fmt::Display>(
        url: &str,
        get_credentials: impl Fn() -> F + Send + Sync + 'static,
    ) -> Result<Self, ConfigError>
    where
        F: Future<Output = Result<(String, String), E>> + Send + 'static,
    {
        let callback: CredentialsCallback = Box::new(move || {
            let credentials = get_credentials();
            Box::pin(async move {
                credentials.await.map_err(|error| {
                    ConnectionError::from_outage(format_args!(
                        "the credentials callback has failed: {error}"
                    ))
                })
            })
        });
        Self::from_target_url(url, Some(callback))
    }

    /// Sets how long Redis may take to reply. The default is 250 ms. With its time in the queue and a
    /// new connection, a call takes at most six times as long.
    ///
    /// # Panics
    /// Where [`try_with_timeout`](Self::try_with_timeout) returns an error.
    #[must_use]
    #[track_caller]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        self.try_with_timeout(timeout).unwrap_or_else(|error| panic!("{error}"))
    }

    /// As [`with_timeout`](Self::with_timeout).
    ///
    /// # Errors
    /// If `timeout` is 0.
    pub fn try_with_timeout(mut self, timeout: Duration) -> Result<Self, ConfigError> {
        if timeout.is_zero() {
            return Err(ConfigError::new("Redis timeout of 0", "Redis could never answer in time"));
        }
        Arc::make_mut(&mut self.settings).timeout = timeout.min(MAX_TIMEOUT);
        Ok(self)
    }

    /// Puts `prefix` and a colon before every key, which separates services that share a server.
    /// [`Server`] has an example.
    #[must_use]
    pub fn with_prefix(mut self, prefix: &str) -> Self {
        Arc::make_mut(&mut self.settings).service_prefix =
            prefix.trim().trim_end_matches(':').into();
        self
    }

    /// Sets what decides while Redis does not answer. [`Server`] has an example.
    #[must_use]
    pub fn with_fallback(mut self, fallback: Fallback) -> Self {
        Arc::make_mut(&mut self.settings).fallback = fallback;
        self
    }

    /// Whether Redis, or a node of its cluster, has stopped answering, the fallback has decided in the last
    /// half second, or its grants are yet to be charged. [`Server`] has an example.
    pub fn is_degraded(&self) -> bool {
        self.router.is_degraded()
    }

    /// These settings, on the connections of a server with the same URL.
    #[cfg(feature = "http")]
    pub(crate) fn with_connections_of(self, other: &Self) -> Self {
        Self { router: Arc::clone(&other.router), ..self }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("timeout", &self.settings.timeout)
            .field("fallback", &self.settings.fallback)
            .finish_non_exhaustive()
    }
}
