//! One rule, checked and ready for decisions.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use ::http::Method;

use crate::http::paths::routes::{Route, parse_methods};
use crate::http::request::client_ip::ClientIpResolver;
use crate::http::request::condition::Condition;
use crate::http::request::field::{Field, RuleRequest};
use crate::http::request::head::RequestHead;
use crate::http::request::key::{KeySource, MAX_FIELD_COUNT};
use crate::http::response::fields::{HeaderTemplate, Headers};
use crate::http::settings::rule::{KeyKind, PolicyList, Rates, Requirement, Rule};
use crate::http::settings::validation::check_rule;
use crate::http::state::client_key::ClientKey;
use crate::http::state::rates::{RateId, RateState, RuleRates};
use crate::http::state::rule::RuleState;
use crate::{AnyPolicy, KeyHasher};

/// Past this many of a selector's policies, each request builds its own plan.
const MAX_CACHED_PLANS: usize = 32;

/// Keeps the plans that one request has built.
pub type RequestPlans = elsa::FrozenVec<Box<Plan>>;

/// One rate of a rule, or of a key's own plan.
pub struct PlanMember {
    pub policy: AnyPolicy,
    /// Whether it is the rule's own, and so the default of its store.
    pub is_own: bool,
    pub state: Arc<RateState>,
    pub template: Arc<HeaderTemplate>,
    #[cfg(feature = "redis")]
    pub remote: Option<Arc<crate::redis::policy::RemotePolicy>>,
}

/// What applies to a key.
#[derive(Clone)]
pub enum Plan {
    /// From the longest period down. With none, only `max_concurrent` applies.
    Rates(Arc<[Arc<PlanMember>]>),
    Unlimited,
    Closed,
}

impl Plan {
    #[inline]
    pub fn get_members(&self) -> &[Arc<PlanMember>] {
        if let Self::Rates(members) = self { members } else { &[] }
    }
}

pub struct CompiledRule {
    pub name: &'static str,
    /// Rules with one identity share their state across reloads.
    pub identity: String,
    pub state: Arc<RuleState>,
    pub rates: RuleRates,
    pub plan: Plan,
    pub key: KeySource,
    pub overrides: HashMap<u128, Plan, KeyHasher>,
    pub remote_override_keys: Vec<ClientKey>,
    /// Empty for all.
    pub methods: Vec<Method>,
    pub conditions: Vec<Condition>,
    /// Whether a request's grant is kept until its response.
    pub is_settled: bool,
    pub source: Rule,
    headers: Headers,
    /// The plans of the first policies that the selector has chosen.
    selected_plans: Box<[OnceLock<(PolicyList, Plan)>]>,
}

/// What a rule is compiled with, beside its own settings.
pub struct RuleContext<'a> {
    pub name: &'static str,
    pub identity: String,
    pub state: Arc<RuleState>,
    pub previous: Option<&'a CompiledRule>,
    pub routes: &'a [Route],
    pub headers: Headers,
    pub resolver: &'a ClientIpResolver,
}

fn compile_key(source: &Rule) -> Result<KeySource, String> {
    Ok(match &source.key.0 {
        KeyKind::Global => KeySource::Global,
        KeyKind::Custom(get_key) => KeySource::Custom(Arc::clone(get_key)),
        KeyKind::Fields(names) => {
            let fields = names.iter().map(|name| Field::parse_field(name));
            match fields.collect::<Result<Vec<_>, _>>().map_err(|cause| format!("key: {cause}"))? {
                fields if !(1..=MAX_FIELD_COUNT).contains(&fields.len()) => {
                    return Err(format!("a key has 1 to {MAX_FIELD_COUNT} fields"));
                }
                fields if fields == [Field::Ip] => KeySource::Ip,
                fields => KeySource::Fields(fields),
            }
        }
    })
}

fn compile_conditions(source: &Rule) -> Result<Vec<Condition>, String> {
    let (mut conditions, mut matches) = (Vec::new(), Vec::<(Field, Vec<&str>)>::new());
    for (name, requirement) in &source.requirements {
        let field = Field::parse_field(name)?;
        match (requirement, matches.iter_mut().find(|(other, _)| *other == field)) {
            (Requirement::Value(value), Some((_, values))) => values.push(value),
            (Requirement::Value(value), None) => matches.push((field, vec![value])),
            (Requirement::Present, _) => conditions.push(Condition::Present(field)),
            (Requirement::Absent, _) => conditions.push(Condition::Absent(field)),
        }
    }
    for (field, values) in matches {
        conditions.push(Condition::from_values(field, &values)?);
    }
    for condition in &conditions {
        if let Condition::Absent(field) = condition
            && conditions.iter().any(|other| {
                !matches!(other, Condition::Absent(_)) && other.get_field() == Some(field)
            })
        {
            return Err(format!(
                "{field} must be both absent and present, so the rule would limit nothing"
            ));
        }
    }
    conditions.extend(source.conditions.iter().cloned().map(Condition::Custom));
    Ok(conditions)
}

impl CompiledRule {
    pub fn new(source: Rule, context: RuleContext<'_>) -> Result<Self, String> {
        check_rule(&source)?;
        let has_plans = !source.overrides.is_empty() || source.policy_selector.is_some();
        let previous_rates = context.previous.map(|previous| &previous.rates);
        let methods =
            source.methods.as_ref().map(|names| parse_methods(names.iter().map(String::as_str)));
        let mut rule = Self {
            name: context.name,
            identity: context.identity,
            state: context.state,
            rates: RuleRates::new(source.rates.get_policies(), has_plans, previous_rates),
            plan: Plan::Closed,
            key: compile_key(&source)?,
            overrides: HashMap::default(),
            remote_override_keys: Vec::new(),
            methods: methods.transpose()?.unwrap_or_default(),
            conditions: compile_conditions(&source)?,
            is_settled: source.charge_statuses.is_some() || source.settles_cost,
            headers: context.headers,
            selected_plans: (source.policy_selector.iter())
                .flat_map(|_| (0..MAX_CACHED_PLANS).map(|_| OnceLock::new()))
                .collect(),
            source,
        };
        rule.check_routes(context.routes)?;
        rule.plan = rule.create_plan(&rule.source.rates, true)?;
        // The keys may be secrets, so errors give their position.
        for ((text, rates), number) in
            std::mem::take(&mut rule.source.overrides).into_iter().zip(1..)
        {
            let (keys, plan) =
                (rule.parse_keys(&text, context.resolver), rule.create_plan(&rates, false)?);
            if keys.is_empty() {
                return Err(format!(
                    "overrides: key {number} is blank, or is not one client's address, or lacks a \"|\" between the values of its fields"
                ));
            }
            // An address also stands for that client without the field.
            for key in keys {
                if rule.overrides.insert(key.local, plan.clone()).is_some() {
                    return Err(format!("overrides: key {number} is the same client as another"));
                }
                rule.remote_override_keys.extend(rule.state.is_remote().then_some(key));
            }
        }
        rule.check_prefetch()?;
        Ok(rule)
    }

    pub fn iter_fields(&self) -> impl Iterator<Item = &Field> {
        self.key.get_fields().iter().chain(self.conditions.iter().filter_map(Condition::get_field))
    }

    fn check_routes(&self, routes: &[Route]) -> Result<(), String> {
        for field in self.iter_fields() {
            let Field::Path(name) = field else { continue };
            let found = routes.iter().map(|route| route.check_capture(name));
            if !found.collect::<Result<Vec<_>, _>>()?.contains(&true) {
                return Err(format!("{field} needs a pattern with {{{name}}}"));
            }
        }
        let is_unreachable = |route: &Route| {
            let methods = route.get_methods();
            !methods.is_empty()
                && !self.methods.is_empty()
                && !methods.iter().any(|method| self.methods.contains(method))
        };
        match routes.iter().any(is_unreachable) {
            true => {
                Err("a pattern's method is not among `methods`, so it would match nothing".into())
            }
            false => Ok(()),
        }
    }

    fn check_prefetch(&self) -> Result<(), &'static str> {
        if self.source.prefetches && !self.state.is_remote() {
            return Err("prefetch is for a rule on Redis, and there is no `redis` setting");
        }
        #[cfg(feature = "redis")]
        if self.source.prefetches {
            let members = self.overrides.values().chain([&self.plan]).flat_map(Plan::get_members);
            members
                .filter_map(|member| member.remote.as_ref())
                .try_for_each(|policy| policy.check_prefetch())?;
        }
        Ok(())
    }

    /// It fails only on Redis, which cannot hold every policy.
    fn create_plan(&self, rates: &Rates, is_own: bool) -> Result<Plan, &'static str> {
        let policies = match rates {
            Rates::Policies(policies) => policies,
            Rates::Unlimited => return Ok(Plan::Unlimited),
            Rates::Closed => return Ok(Plan::Closed),
        };
        let mut sorted: Vec<_> =
            policies.iter().zip(RateId::list_ids(policies)).enumerate().collect();
        sorted.sort_by_key(|(_, (_, id))| std::cmp::Reverse(id.period));
        let create_member =
            |(position, (index, (policy, id))): (usize, (usize, (&AnyPolicy, RateId)))| {
                // In response fields, one identifier stands for one rate.
                let name = if index == 0 {
                    self.name.into()
                } else {
                    format!("{}-{}", self.name, index + 1)
                };
                Ok(Arc::new(PlanMember {
                    policy: *policy,
                    is_own,
                    state: self.rates.open_state(id, position),
                    template: Arc::new(HeaderTemplate::new(self.headers, &name, policy)),
                    #[cfg(feature = "redis")]
                    remote: (self.state.is_remote())
                        .then(|| {
                            crate::http::state::remote::create_policy(
                                *policy,
                                id,
                                position,
                                policies.len() == 1,
                            )
                        })
                        .transpose()?,
                }))
            };
        sorted.into_iter().enumerate().map(create_member).collect::<Result<_, _>>().map(Plan::Rates)
    }

    #[inline]
    pub fn applies_to(&self, request: RuleRequest<'_>) -> bool {
        (self.methods.is_empty() || self.methods.contains(request.head.method))
            && self.conditions.iter().all(|condition| condition.is_met(request))
    }

    #[inline(always)]
    pub fn compute_cost(&self, request: &RequestHead<'_>) -> u64 {
        self.source.cost.as_ref().map_or(self.source.fixed_cost, |get_cost| get_cost(request))
    }

    #[inline(always)]
    pub fn select_plan<'a>(
        &'a self,
        key: u128,
        request: &RequestHead<'_>,
        plans: &'a RequestPlans,
    ) -> &'a Plan {
        if !self.overrides.is_empty()
            && let Some(plan) = self.overrides.get(&key)
        {
            return plan;
        }
        let Some(select) = &self.source.policy_selector else { return &self.plan };
        let mut policies = PolicyList::new();
        select(request, &mut policies);
        if policies.is_empty() {
            return &self.plan;
        }
        let mut cached = self.selected_plans.iter().map_while(OnceLock::get);
        match cached.find(|(cached_policies, _)| *cached_policies == policies) {
            Some((_, plan)) => plan,
            None => plans.push_get(Box::new(self.create_selected_plan(&policies))),
        }
    }

    #[cold]
    fn create_selected_plan(&self, policies: &PolicyList) -> Plan {
        let plan = match policies[..] == *self.source.rates.get_policies() {
            true => self.plan.clone(),
            false => match self.create_plan(&Rates::Policies(policies.clone()), false) {
                Ok(plan) => plan,
                Err(cause) => {
                    super::telemetry::log_invalid_plan(self.name, cause);
                    return self.plan.clone();
                }
            },
        };
        if let Some(cell) = self.selected_plans.iter().find(|cell| cell.get().is_none()) {
            let _taken_meanwhile = cell.set((policies.clone(), plan.clone()));
        }
        plan
    }

    /// Every plan that the key is known to be able to have. The first is its own, unless one is selected.
    pub fn iter_possible_plans(&self, key: u128) -> impl Iterator<Item = &Plan> {
        let own = self.overrides.get(&key);
        let selected =
            self.selected_plans.iter().map_while(OnceLock::get).filter(move |_| own.is_none());
        std::iter::once(own.unwrap_or(&self.plan)).chain(selected.map(|(_, plan)| plan))
    }

    pub fn parse_keys(&self, text: &str, resolver: &ClientIpResolver) -> Vec<ClientKey> {
        let mut keys = Vec::new();
        self.key.parse_keys(text, resolver, |value| keys.push(self.state.create_key(value)));
        keys
    }
}
