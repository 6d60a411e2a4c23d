//! Decides on one request: which rules apply, and whether they all grant it.

use std::net::IpAddr;
use std::sync::Arc;

use smallvec::SmallVec;

use super::admission::{Admission, AdmissionBuilder};
use super::compile::{CompiledRule, CompiledRules, EXEMPT_PATTERN};
use crate::algorithm::QuotaStatus;
use crate::http::RequestHead;
use crate::http::paths::pattern::{Matches, Patterns};
use crate::http::paths::variants::{collect_variants, is_plain};
use crate::http::request::client_ip::{contains_address, find_peer};
use crate::http::response::fields::{HeaderTemplate, Headers, ResponseFields};
use crate::http::settings::rule::KeyKind;
use crate::http::state::backend::{ClientKey, MemberHandle, Plan, PlanMember};
use crate::limiter::erased::get_timed_store;
use crate::limiter::multi::{Charge, reserve_charges};
use crate::outcome::{Denied, Grant};
use crate::wait::QueueStore;
use crate::wait::TimedStore;
use crate::wait::joint::{JointLimit, JointResult, acquire_jointly};

/// A decision, before its response is made.
pub(crate) enum Outcome {
    Granted(Admission),
    Refused(Arc<CompiledRule>, Arc<HeaderTemplate>, Denied),
    MissingPeer,
    PathTooLong,
}

/// What one rule asks of one request.
#[derive(Clone)]
pub(crate) struct RuleCharge {
    pub rule_index: usize,
    pub permits: u64,
    pub key: ClientKey,
    /// `None` for the rule's own.
    pub plan: Option<Plan>,
}

pub(crate) type RuleCharges = SmallVec<[RuleCharge; 2]>;

/// One rate of one rule's charge.
#[derive(Clone, Copy)]
pub(crate) struct MemberCharge<'a> {
    pub rule: &'a Arc<CompiledRule>,
    pub charge: &'a RuleCharge,
    pub index: usize,
    pub member: &'a PlanMember,
}

type MemberCharges<'a> = SmallVec<[MemberCharge<'a>; 3]>;

/// Each member's grant, with its status if that is known or needed.
pub(crate) type MemberGrants = SmallVec<[(Grant, Option<QuotaStatus>); 3]>;

impl<'a> MemberCharge<'a> {
    pub fn iter_members(
        rule: &'a Arc<CompiledRule>,
        charge: &'a RuleCharge,
    ) -> impl Iterator<Item = Self> {
        charge
            .plan
            .as_ref()
            .unwrap_or(&rule.plan)
            .iter()
            .enumerate()
            .map(move |(index, member)| Self { rule, charge, index, member })
    }

    #[inline(always)]
    pub fn select_local(&self) -> MemberHandle<'a> {
        self.rule.state.select_local(
            self.member,
            self.charge.plan.is_none(),
            &self.charge.key.local,
        )
    }

    #[inline(always)]
    fn has_local_waiters(&self) -> bool {
        self.rule.source.max_wait > 0 && self.select_local().has_waiters()
    }

    #[cfg(feature = "redis")]
    pub fn select_remote(&self) -> Option<crate::redis::backend::RemoteKey> {
        self.rule.state.redis.as_ref()?.select_key(
            self.member,
            self.charge.plan.is_none(),
            &self.charge.key,
        )
    }

    #[cold]
    fn refuse_request(&self, denied: Denied) -> Outcome {
        Outcome::Refused(Arc::clone(self.rule), Arc::clone(&self.member.template), denied)
    }
}

impl CompiledRules {
    /// The outcome, or the charges if reaching it takes a wait. Nothing is charged in that case.
    #[inline(always)]
    pub fn decide_now(&self, request: &RequestHead<'_>) -> Result<Outcome, Box<RuleCharges>> {
        if !self.has_single_rule {
            return self.decide_matching(request);
        }
        match self.create_charge(0, request) {
            Some(charge) => self.charge_rule(charge),
            None => Ok(self.handle_missing_peer(0)),
        }
    }

    #[inline(never)]
    fn decide_matching(&self, request: &RequestHead<'_>) -> Result<Outcome, Box<RuleCharges>> {
        let (mut matches, mut charges) = (Matches::new(), RuleCharges::new());
        match &self.patterns {
            None => matches.extend(0..self.rules.len() as u32),
            Some(patterns) if !match_path(patterns, request.get_path(), &mut matches) => {
                return Ok(Outcome::PathTooLong);
            }
            Some(_) => {}
        }
        if !self.exempt_networks.is_empty()
            && self
                .resolve_client(request)
                .is_some_and(|client| contains_address(&self.exempt_networks, client))
        {
            matches.clear();
        }
        for index in matches
            .iter()
            .map(|index| *index as usize)
            .filter(|index| applies_to_request(&self.rules[*index], request))
        {
            match self.create_charge(index, request) {
                Some(charge) => charges.push(charge),
                None => match self.handle_missing_peer(index) {
                    Outcome::Granted(_) => {}
                    outcome => return Ok(outcome),
                },
            }
        }
        if charges.len() == 1 {
            self.charge_rule(charges.swap_remove(0))
        } else {
            self.charge_rules(charges)
        }
    }

    #[cold]
    fn handle_missing_peer(&self, rule_index: usize) -> Outcome {
        super::telemetry::log_missing_peer();
        // A dry run must not fail requests.
        if self.rules[rule_index].source.dry_run {
            Outcome::Granted(Admission::default())
        } else {
            Outcome::MissingPeer
        }
    }

    #[inline(always)]
    fn resolve_client(&self, request: &RequestHead<'_>) -> Option<IpAddr> {
        let peer = match &self.peer {
            None => find_peer(request),
            Some(get_peer) => get_peer(request),
        };
        Some(self.resolver.resolve_client(peer?, request.headers))
    }

    /// `None` if the rule needs an address and there is none.
    #[inline(always)]
    fn create_charge(&self, rule_index: usize, request: &RequestHead<'_>) -> Option<RuleCharge> {
        let rule = &*self.rules[rule_index];
        let key = match &rule.key {
            KeyKind::Global => Some(rule.state.create_global_key()),
            KeyKind::Ip => None,
            KeyKind::Header(name) => request
                .headers
                .get(name)
                .and_then(|value| rule.create_header_key(name, value.as_bytes())),
            KeyKind::Custom(get_key) => {
                get_key(request).map(|text| rule.state.create_text_key(text.as_bytes()))
            }
        };
        let key = match key {
            Some(key) => key,
            None => rule
                .state
                .create_address_key(self.resolver.compute_key(self.resolve_client(request)?)),
        };
        let has_plans = !rule.overrides.is_empty() || rule.source.policy_selector.is_some();
        let plan = if has_plans { self.select_plan(rule, key.local, request) } else { None };
        let permits =
            rule.source.cost.as_ref().map_or(rule.source.fixed_cost, |get_cost| get_cost(request));
        Some(RuleCharge { rule_index, permits, key, plan })
    }

    fn select_plan(
        &self,
        rule: &CompiledRule,
        key: u128,
        request: &RequestHead<'_>,
    ) -> Option<Plan> {
        rule.overrides.get(&key).cloned().or_else(|| {
            let policy = rule.source.policy_selector.as_ref()?(request)
                .filter(|policy| *policy != rule.source.policy)?;
            rule.get_selected_plan(policy, self.headers)
                .inspect_err(|cause| super::telemetry::log_invalid_plan(rule.name, cause))
                .ok()
        })
    }

    /// One rate in process, with nothing to keep for the response, needs no probe and no rollback.
    #[inline(always)]
    fn charge_rule(&self, charge: RuleCharge) -> Result<Outcome, Box<RuleCharges>> {
        let rule = &self.rules[charge.rule_index];
        let is_simple =
            !(rule.is_settled | rule.source.dry_run | self.exposes_status | rule.state.is_remote());
        let ([member], true) = (&charge.plan.as_ref().unwrap_or(&rule.plan)[..], is_simple) else {
            return self.charge_rules([charge].into_iter().collect());
        };
        let member = MemberCharge { rule, charge: &charge, index: 0, member };
        let (max_wait, needs_status) = (rule.source.max_wait, self.headers != Headers::None);
        if !member.has_local_waiters() {
            let key = charge.key.local;
            match rule.state.try_acquire_local(
                member.member,
                charge.plan.is_none(),
                &key,
                charge.permits,
                needs_status,
            ) {
                Ok(status) => {
                    rule.record_grant();
                    let fields =
                        status.map(|status| ResponseFields::new(&member.member.template, status));
                    return Ok(Outcome::Granted(Admission::from_fields(fields)));
                }
                Err(denied) if denied.wait > max_wait => return Ok(member.refuse_request(denied)),
                Err(_) => {}
            }
        }
        Err(Box::new([charge].into_iter().collect()))
    }

    /// The members of the rules that are enforced, which are charged all or nothing.
    fn collect_enforced<'a>(&'a self, charges: &'a [RuleCharge]) -> MemberCharges<'a> {
        let mut members = MemberCharges::new();
        for charge in charges {
            let rule = &self.rules[charge.rule_index];
            if !rule.source.dry_run {
                MemberCharge::iter_members(rule, charge).for_each(|member| members.push(member));
            }
        }
        members
    }

    fn iter_dry_runs<'a>(
        &'a self,
        charges: &'a [RuleCharge],
    ) -> impl Iterator<Item = MemberCharges<'a>> + Send {
        let dry_runs = charges.iter().filter(|charge| self.rules[charge.rule_index].source.dry_run);
        dry_runs.map(|charge| {
            MemberCharge::iter_members(&self.rules[charge.rule_index], charge).collect()
        })
    }

    #[inline(never)]
    fn charge_rules(&self, charges: RuleCharges) -> Result<Outcome, Box<RuleCharges>> {
        let outcome = match &charges[..] {
            [] => Some(Outcome::Granted(Admission::default())),
            // Either all of a set's rules are on Redis, or none is.
            _ if self.rules[0].state.is_remote() => None,
            charges => self.charge_locally(charges),
        };
        outcome.ok_or_else(|| Box::new(charges))
    }

    /// `None` if the request may wait.
    fn charge_locally(&self, charges: &[RuleCharge]) -> Option<Outcome> {
        let members = self.collect_enforced(charges);
        if members.iter().any(MemberCharge::has_local_waiters) {
            return None;
        }
        match reserve_local_members(&members, 0) {
            Ok(grants) => Some(self.build_local_admission(charges, &members, grants, 0)),
            Err((index, denied)) => (denied.wait > members[index].rule.source.max_wait)
                .then(|| members[index].refuse_request(denied)),
        }
    }

    fn build_local_admission(
        &self,
        charges: &[RuleCharge],
        members: &[MemberCharge<'_>],
        grants: MemberGrants,
        delay: u64,
    ) -> Outcome {
        let mut admission = AdmissionBuilder::new(self, delay);
        admission.add_grants(members, grants);
        for members in self.iter_dry_runs(charges) {
            let max_wait = members.first().map_or(0, |member| member.rule.source.max_wait);
            admission.add_dry_run(&members, reserve_local_members(&members, max_wait));
        }
        Outcome::Granted(admission.build_admission())
    }

    /// Waits in the queues of the rules that allow it, or for Redis.
    pub async fn decide_deferred(&self, charges: &[RuleCharge]) -> Outcome {
        let members = self.collect_enforced(charges);
        #[cfg(feature = "redis")]
        if self.redis.is_some() {
            return self.decide_on_redis(charges, &members).await;
        }
        let limiters: Vec<_> = members.iter().map(MemberCharge::select_local).collect();
        match wait_for_members(&members, limiters.iter().map(get_timed_store).collect()).await {
            Ok(grants) => {
                let delay = grants.iter().map(|grant| grant.delay).max().unwrap_or(0);
                self.build_local_admission(
                    charges,
                    &members,
                    grants.into_iter().map(|grant| (grant, None)).collect(),
                    delay,
                )
            }
            Err((index, denied)) => members[index].refuse_request(denied),
        }
    }

    #[cfg(feature = "redis")]
    async fn decide_on_redis(
        &self,
        charges: &[RuleCharge],
        members: &[MemberCharge<'_>],
    ) -> Outcome {
        let (grants, delay) = match remote::acquire_members(members).await {
            Ok(granted) => granted,
            Err((index, denied)) => return members[index].refuse_request(denied),
        };
        let mut admission = AdmissionBuilder::new(self, delay);
        admission.add_grants(members, grants);
        for members in self.iter_dry_runs(charges).collect::<Vec<_>>() {
            let max_wait = members.first().map_or(0, |member| member.rule.source.max_wait);
            admission.add_dry_run(&members, remote::reserve_members(&members, max_wait).await);
        }
        Outcome::Granted(admission.build_admission())
    }
}

/// Waits for each member's store up to its rule's `max_wait`.
async fn wait_for_members(
    members: &[MemberCharge<'_>],
    stores: Vec<&dyn TimedStore>,
) -> JointResult {
    let limits = std::iter::zip(members, stores).map(|(member, store)| JointLimit {
        store,
        permits: member.charge.permits,
        timeout: member.rule.source.max_wait,
    });
    acquire_jointly(&limits.collect::<Vec<_>>()).await
}

fn reserve_local_members(
    members: &[MemberCharge<'_>],
    max_wait: u64,
) -> Result<MemberGrants, (usize, Denied)> {
    // `push` builds in place, where `collect` would copy each vector.
    let (mut requests, mut grants) = (SmallVec::<[_; 3]>::new(), MemberGrants::new());
    members.iter().for_each(|member| requests.push((member.select_local(), member.charge.permits)));
    let mut charges = SmallVec::<[_; 3]>::new();
    requests.iter().for_each(|request| charges.push(Charge::new(request)));
    reserve_charges(&requests, &mut charges, max_wait)?;
    charges.iter_mut().for_each(|charge| grants.push((charge.take_grant(), None)));
    Ok(grants)
}

#[cfg(feature = "redis")]
mod remote {
    use super::{MemberCharge, MemberGrants, wait_for_members};
    use crate::algorithm::Request;
    use crate::limiter::limit::Limit;
    use crate::outcome::{Denied, Grant};
    use crate::redis::reservation::{CancellableReservation, KeyCalls};
    use crate::wait::QueueStore;

    /// Charges every member in one script call, which it queues before it returns.
    pub fn reserve_members(
        members: &[MemberCharge<'_>],
        max_wait: u64,
    ) -> impl Future<Output = Result<MemberGrants, (usize, Denied)>> + use<> {
        let (indices, calls): (Vec<_>, KeyCalls) = (members.iter().enumerate())
            .filter(|(_, member)| member.charge.permits > 0)
            .filter_map(|(index, member)| {
                Some((index, member.select_remote()?.start_call(member.charge.permits)))
            })
            .unzip();
        let create_empty_grant = |member: &MemberCharge<'_>| {
            let key = (member.charge.permits == 0).then(|| member.select_remote()).flatten();
            (key.map_or(Grant::EMPTY, |key| key.create_empty_grant()), None)
        };
        let mut grants: MemberGrants = members.iter().map(create_empty_grant).collect();
        let reservation = (!calls.is_empty())
            .then(|| CancellableReservation::start_reservation(calls, Request::new(0, max_wait)));
        async move {
            if let Some(reservation) = reservation {
                let granted = reservation
                    .wait_for_decision()
                    .await
                    .map_err(|(index, denied)| (indices[index], denied))?;
                indices.iter().zip(granted).for_each(|(index, grant)| {
                    grants[*index] = (grant.timed.grant, Some(grant.status))
                });
            }
            Ok(grants)
        }
    }

    /// The grants, and how long the request waited for them.
    pub async fn acquire_members(
        members: &[MemberCharge<'_>],
    ) -> Result<(MemberGrants, u64), (usize, Denied)> {
        let has_waiters = |member: &MemberCharge<'_>| {
            member.rule.source.max_wait > 0
                && member.select_remote().is_some_and(|key| key.has_waiters())
        };
        if !members.iter().any(has_waiters) {
            match reserve_members(members, 0).await {
                Err((index, denied)) if denied.wait <= members[index].rule.source.max_wait => {}
                result => return result.map(|grants| (grants, 0)),
            }
        }
        let keys: Vec<_> = members.iter().filter_map(MemberCharge::select_remote).collect();
        let grants = wait_for_members(members, keys.iter().map(|key| key as _).collect()).await?;
        let delay = grants.iter().map(|grant| grant.delay).max().unwrap_or(0);
        Ok((
            grants
                .into_iter()
                .zip(&keys)
                .map(|(grant, key)| (grant, Some(key.get_quota())))
                .collect(),
            delay,
        ))
    }
}

fn applies_to_request(rule: &CompiledRule, request: &RequestHead<'_>) -> bool {
    let has_value = |(name, values): &(::http::HeaderName, Vec<String>)| {
        let mut lines =
            request.headers.get_all(name).into_iter().map(|line| line.as_bytes().trim_ascii());
        lines.any(|line| values.iter().any(|value| line.eq_ignore_ascii_case(value.as_bytes())))
    };
    (rule.methods.is_empty() || rule.methods.contains(request.method))
        && rule.header_matches.iter().all(has_value)
        && rule.source.conditions.iter().all(|condition| condition(request))
}

/// Collects the rules that match any variant of `path`, each once, unless every variant is exempt.
/// Returns false if the variants are too large to compute.
fn match_path(patterns: &Patterns, path: &str, matches: &mut Matches) -> bool {
    let mut is_exempt = true;
    let mut match_variant = |variant: &str| {
        let start = matches.len();
        patterns.find_matches(variant, matches);
        is_exempt &= matches[start..].contains(&EXEMPT_PATTERN);
    };
    if is_plain(path) {
        match_variant(path);
    } else {
        let Some(variants) = collect_variants(path) else { return false };
        variants.iter().for_each(|variant| match_variant(variant));
    }
    matches.retain(|number| !is_exempt && *number != EXEMPT_PATTERN);
    matches.sort_unstable();
    matches.dedup();
    true
}
