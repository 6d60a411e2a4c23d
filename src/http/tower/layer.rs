use std::ops::Deref;

use tower_layer::Layer;

use super::RateLimit;
use crate::error::ConfigError;
use crate::http::{Builder, Config, Key, Rule, RuleSet};
use crate::policy::Policy;

/// Limits the requests to a tower service. Clones share their limits.
///
/// It dereferences to its [`RuleSet`], which has the counts, reloading and inspection.
///
/// ```
/// use atomic_limiter::{Rate, TokenBucket, http::RateLimitLayer};
/// use axum::{Router, routing::get};
///
/// let app: Router = Router::new()
///     .route("/", get(async || "hello"))
///     .layer(RateLimitLayer::new(TokenBucket::new(Rate::per_second(100))))
///     .layer(RateLimitLayer::per_ip(TokenBucket::new(Rate::per_minute(60))));
/// ```
#[derive(Clone, Debug)]
pub struct RateLimitLayer(RuleSet);

impl RateLimitLayer {
    /// One limit for the whole service. [`RateLimitLayer`] has an example.
    pub fn new(policy: impl Policy) -> Self {
        Self::build_for_all_paths(policy, Key::global())
    }

    /// One limit for each client address. The server must supply the peer's address.
    /// [`RateLimitLayer`] has an example.
    pub fn per_ip(policy: impl Policy) -> Self {
        Self::build_for_all_paths(policy, Key::ip())
    }

    fn build_for_all_paths(policy: impl Policy, key: Key) -> Self {
        Self::builder()
            .rule(Rule::new("/**", policy).name("default").key(key))
            .build()
            .expect("these settings are valid")
    }

    /// The rules of a configuration file. [`Config`] has an example.
    ///
    /// # Errors
    /// Naming the rule or setting, and the cause.
    pub fn from_config(config: Config) -> Result<Self, ConfigError> {
        config.into_builder()?.build()
    }

    /// A builder with no rules yet. [`Builder`] has an example.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Each rule's counts since it was added. [`RuleCounts`](crate::http::RuleCounts) has an example.
    pub fn counts(&self) -> impl Iterator<Item = crate::http::RuleCounts<'_>> {
        self.0.iter_counts()
    }
}

impl From<RuleSet> for RateLimitLayer {
    fn from(rules: RuleSet) -> Self {
        Self(rules)
    }
}

impl Deref for RateLimitLayer {
    type Target = RuleSet;

    fn deref(&self) -> &RuleSet {
        &self.0
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit { inner, rules: self.0.clone() }
    }
}

impl Builder {
    /// Checks the settings and builds the layer. [`Builder`] has an example.
    ///
    /// # Errors
    /// Naming the rule or setting, and the cause.
    pub fn build(self) -> Result<RateLimitLayer, ConfigError> {
        self.build_rule_set().map(RateLimitLayer::from)
    }
}
