//! One rule, as the user describes it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::http::request::head::{Extractor, RequestHead};
use crate::outcome::to_nanos;
use crate::policy::{AnyPolicy, Policy, list_members};

/// The members of a policy.
pub type PolicyList = SmallVec<[AnyPolicy; 1]>;

/// Adds the members of the policy that it selects, if any. They are large, so they are not returned.
type PolicySelector = Arc<dyn Fn(&RequestHead<'_>, &mut PolicyList) + Send + Sync>;

/// What a rule, or one of its keys, may use.
#[derive(Clone)]
pub enum Rates {
    Policies(PolicyList),
    Unlimited,
    Closed,
}

impl Rates {
    pub fn from_policy(policy: impl Policy) -> Self {
        Self::Policies(list_members(policy).collect())
    }

    pub fn get_policies(&self) -> &[AnyPolicy] {
        if let Self::Policies(policies) = self { policies } else { &[] }
    }
}

/// What a request's field must be.
#[derive(Clone)]
pub enum Requirement {
    Value(String),
    Present,
    Absent,
}

/// What a rule counts requests by. The default is one count for everybody.
///
/// ```
/// use atomic_limiter::http::Key;
///
/// let by_api_key = Key::header("x-api-key");
/// let (for_everybody, by_address) = (Key::global(), Key::ip());
/// let by_user_and_organization = Key::fields(["attribute:user", "path:org"]);
/// let by_method = Key::custom(|request| Some(request.method.to_string()));
/// ```
#[derive(Clone)]
pub struct Key(pub(crate) KeyKind);

#[derive(Clone)]
pub enum KeyKind {
    Global,
    Fields(Vec<String>),
    Custom(Extractor<Option<String>>),
}

impl Key {
    /// One count for everybody. [`Key`] has an example.
    pub fn global() -> Self {
        Self(KeyKind::Global)
    }

    /// One count for each client address, or IPv6 prefix. [`Key`] has an example.
    pub fn ip() -> Self {
        Self::fields(["ip"])
    }

    /// One count for each value of a header. Requests that lack it are counted by address.
    /// [`Key`] has an example.
    pub fn header(name: impl Into<String>) -> Self {
        Self::fields([format!("header:{}", name.into())])
    }

    /// One count for each combination of these [request fields](crate::http#request-fields), such as `host` or
    /// `query:token`. The address stands in for one that a request lacks.
    pub fn fields(names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(KeyKind::Fields(names.into_iter().map(Into::into).collect()))
    }

    /// One count for each text that `key` returns. On `None`, the request is counted by address.
    /// [`Key`] has an example.
    pub fn custom(
        key: impl Fn(&RequestHead<'_>) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self(KeyKind::Custom(Arc::new(key)))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}

/// A limit on the requests whose path matches a pattern.
///
/// ```
/// use atomic_limiter::http::{Key, Rule};
/// use atomic_limiter::{Rate, SlidingWindow};
///
/// let rule = Rule::new("/get/{id}", SlidingWindow::new(Rate::per_second(1))).key(Key::ip()).methods(["GET"]);
/// let uploads = Rule::new("/upload/**", SlidingWindow::new(Rate::per_minute(600)))
///     .with_path("/import/**")
///     .name("uploads")
///     .cost(|request| if request.method == "PUT" { 10 } else { 1 })
///     .with_cost_settlement()
///     .max_wait(std::time::Duration::from_secs(2))
///     .dry_run(true);
/// ```
#[derive(Clone)]
#[must_use]
pub struct Rule {
    pub(crate) paths: Vec<String>,
    pub(crate) exclusions: Vec<String>,
    pub(crate) rates: Rates,
    pub(crate) block_for: u64,
    pub(crate) max_concurrent: Option<u64>,
    pub(crate) name: Option<String>,
    pub(crate) key: Key,
    pub(crate) methods: Option<Vec<String>>,
    pub(crate) fixed_cost: u64,
    pub(crate) cost: Option<Extractor<u64>>,
    pub(crate) max_wait: u64,
    pub(crate) max_keys: Option<usize>,
    pub(crate) dry_run: bool,
    pub(crate) overrides: Vec<(String, Rates)>,
    pub(crate) policy_selector: Option<PolicySelector>,
    /// Each with the name of its field.
    pub(crate) requirements: Vec<(String, Requirement)>,
    pub(crate) conditions: Vec<Extractor<bool>>,
    pub(crate) charge_statuses: Option<Vec<u16>>,
    pub(crate) settles_cost: bool,
    pub(crate) prefetches: bool,
}

impl Rule {
    /// A rule for every method, with one count for everybody. A tuple policy gives it several rates.
    /// [`Rule`] has an example.
    pub fn new(path: impl Into<String>, policy: impl Policy) -> Self {
        Self::from_rates(vec![path.into()], Rates::from_policy(policy))
    }

    /// A rule with no rate, which allows each key `max_count` requests in flight, as
    /// [`max_concurrent`](Self::max_concurrent) does.
    pub fn from_max_concurrent(path: impl Into<String>, max_count: u64) -> Self {
        Self::from_rates(vec![path.into()], Rates::Policies(PolicyList::new()))
            .max_concurrent(max_count)
    }

    /// A rule that refuses every request that it matches, except from a key with an override.
    pub fn refuse_all(path: impl Into<String>) -> Self {
        Self::from_rates(vec![path.into()], Rates::Closed)
    }

    /// Whether it has a closure, which no configuration file can stand in for.
    pub(crate) fn has_closure(&self) -> bool {
        matches!(self.key.0, KeyKind::Custom(_))
            || self.cost.is_some()
            || self.policy_selector.is_some()
            || !self.conditions.is_empty()
    }

    pub(crate) fn from_rates(paths: Vec<String>, rates: Rates) -> Self {
        Self {
            paths,
            exclusions: Vec::new(),
            rates,
            block_for: 0,
            max_concurrent: None,
            name: None,
            key: Key::global(),
            methods: None,
            fixed_cost: 1,
            cost: None,
            max_wait: 0,
            max_keys: None,
            dry_run: false,
            overrides: Vec::new(),
            policy_selector: None,
            requirements: Vec::new(),
            conditions: Vec::new(),
            charge_statuses: None,
            settles_cost: false,
            prefetches: false,
        }
    }

    pub(crate) fn is_global(&self) -> bool {
        matches!(self.key.0, KeyKind::Global)
    }

    /// Names the rule in response fields, events, counts and Redis keys. The default is its path.
    /// A named rule keeps its state when its other settings change. [`Rule`] has an example.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Sets what requests are counted by. [`Rule`] has an example.
    pub fn key(self, key: Key) -> Self {
        Self { key, ..self }
    }

    /// Applies the rule to these methods only. `GET` includes `HEAD`. [`Rule`] has an example.
    pub fn methods(self, methods: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self {
            methods: Some(methods.into_iter().map(|method| method.as_ref().into()).collect()),
            ..self
        }
    }

    /// Sets how many permits a request costs. The default is 1. [`Rule`] has an example.
    pub fn cost(self, cost: impl Fn(&RequestHead<'_>) -> u64 + Send + Sync + 'static) -> Self {
        Self { cost: Some(Arc::new(cost)), ..self }
    }

    /// Delays a request by up to this long instead of refusing it. [`Rule`] has an example.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait: to_nanos(max_wait), ..self }
    }

    /// After a rate has refused a key, refuses it for this long. Later refusals do not extend that.
    pub fn block_for(self, duration: Duration) -> Self {
        Self { block_for: to_nanos(duration), ..self }
    }

    /// Allows each key this many requests in flight in this process, each until its response's body ends or is
    /// dropped. A refusal for that charges no rate.
    pub fn max_concurrent(self, max_count: u64) -> Self {
        Self { max_concurrent: Some(max_count), ..self }
    }

    /// Caps the clients that are tracked, as [`KeyedLimiter`](crate::KeyedLimiter) does. On Redis it caps the
    /// keys that this process adds for each rate.
    pub fn max_keys(self, max_keys: usize) -> Self {
        Self { max_keys: Some(max_keys), ..self }
    }

    /// As [`RedisLimiter::with_prefetch`](crate::redis::RedisLimiter::with_prefetch), for a rule on Redis.
    #[cfg(feature = "redis")]
    pub fn with_prefetch(self) -> Self {
        Self { prefetches: true, ..self }
    }

    /// Logs and counts what the rule would refuse, and lets it pass. [`Rule`] has an example.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Adds a pattern, whose requests share the rule's counts. [`Rule`] has an example.
    pub fn with_path(mut self, path: impl Into<String>) -> Self {
        self.paths.push(path.into());
        self
    }

    /// Frees the paths that match a pattern from this rule. A method may precede it.
    pub fn with_exclusion(mut self, path: impl Into<String>) -> Self {
        self.exclusions.push(path.into());
        self
    }

    /// Gives one key a policy of its own. The key is an address, or the text that the rule counts by.
    /// Whoever can send that text gets the policy, so count by what authentication supplies.
    ///
    /// ```
    /// use atomic_limiter::http::{Key, Rule};
    /// use atomic_limiter::{Rate, TokenBucket};
    ///
    /// let rule = Rule::new("/api/**", TokenBucket::new(Rate::per_second(10)))
    ///     .key(Key::fields(["attribute:customer"]))
    ///     .with_override("customer-17", TokenBucket::new(Rate::per_second(50)))
    ///     .with_unlimited_key("monitoring");
    /// ```
    pub fn with_override(mut self, key: impl Into<String>, policy: impl Policy) -> Self {
        self.overrides.push((key.into(), Rates::from_policy(policy)));
        self
    }

    /// Frees one key from the rule. [`with_override`](Self::with_override) has an example.
    pub fn with_unlimited_key(mut self, key: impl Into<String>) -> Self {
        self.overrides.push((key.into(), Rates::Unlimited));
        self
    }

    /// Refuses every request of one key.
    pub fn with_refused_key(mut self, key: impl Into<String>) -> Self {
        self.overrides.push((key.into(), Rates::Closed));
        self
    }

    /// Chooses each request's policy, such as the plan that an authentication layer attached. `None`
    /// leaves the rule's own, and an override takes precedence. The [module's page](crate::http#plans) has
    /// an example.
    pub fn with_policy_selector<P: Policy>(
        self,
        select: impl Fn(&RequestHead<'_>) -> Option<P> + Send + Sync + 'static,
    ) -> Self {
        Self {
            policy_selector: Some(Arc::new(move |request, policies| {
                if let Some(policy) = select(request) {
                    list_members(policy).for_each(|member| policies.push(member));
                }
            })),
            ..self
        }
    }

    /// Applies the rule only to requests that `condition` accepts.
    ///
    /// ```
    /// use atomic_limiter::{Rate, TokenBucket, http::Rule};
    ///
    /// let searches = Rule::new("/items", TokenBucket::new(Rate::per_second(5)))
    ///     .with_condition(|request| request.uri.query().is_some())
    ///     .with_header_match("x-plan", "free");
    /// ```
    pub fn with_condition(
        mut self,
        condition: impl Fn(&RequestHead<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.conditions.push(Arc::new(condition));
        self
    }

    /// Applies the rule only to requests with this header value, in any letter case. Values for one
    /// header are alternatives. [`with_condition`](Self::with_condition) has an example.
    pub fn with_header_match(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.with_match(format!("header:{}", name.into()), value)
    }

    /// As [`with_header_match`](Self::with_header_match), for any [request field](crate::http#request-fields).
    /// A value of `ip` is an address or a network.
    ///
    /// ```
    /// use atomic_limiter::{Rate, TokenBucket, http::Rule};
    ///
    /// let anonymous_exports = Rule::new("GET /reports/**", TokenBucket::new(Rate::per_minute(5)))
    ///     .with_match("query:format", "csv")
    ///     .with_match_present("query:year")
    ///     .with_match_absent("attribute:user");
    /// ```
    pub fn with_match(mut self, field: impl Into<String>, value: impl Into<String>) -> Self {
        self.requirements.push((field.into(), Requirement::Value(value.into())));
        self
    }

    /// Applies the rule only to requests that have this field, even if it is blank.
    pub fn with_match_present(mut self, field: impl Into<String>) -> Self {
        self.requirements.push((field.into(), Requirement::Present));
        self
    }

    /// Applies the rule only to requests in which this field is missing or blank.
    pub fn with_match_absent(mut self, field: impl Into<String>) -> Self {
        self.requirements.push((field.into(), Requirement::Absent));
        self
    }

    /// Charges a request on arrival, and refunds it unless its response has one of these statuses.
    ///
    /// ```
    /// use atomic_limiter::http::{Key, Rule};
    /// use atomic_limiter::{Rate, SlidingWindow};
    ///
    /// let failed_logins = Rule::new("/login", SlidingWindow::new(Rate::per_hour(5)))
    ///     .key(Key::ip())
    ///     .with_charge_statuses([401, 403]);
    /// ```
    pub fn with_charge_statuses(self, statuses: impl IntoIterator<Item = u16>) -> Self {
        Self { charge_statuses: Some(statuses.into_iter().collect()), ..self }
    }

    /// Settles each request at the [`ActualCost`](crate::http::ActualCost) or the
    /// [`StreamedCost`](crate::http::StreamedCost) in its response, if there is one.
    pub fn with_cost_settlement(self) -> Self {
        Self { settles_cost: true, ..self }
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rates: Vec<_> = self.rates.get_policies().iter().map(AnyPolicy::get_rate).collect();
        f.debug_struct("Rule")
            .field("paths", &self.paths)
            .field("rates", &rates)
            .finish_non_exhaustive()
    }
}
