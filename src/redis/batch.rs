//! Sends one batch to its node, and gives each call its outcome or its next destination.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use ::redis::{ErrorKind, RedisError, RedisResult, ServerErrorKind, Value};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, timeout_at};

use super::connection::{Connection, create_random_id};
use super::driver::spawn_task;
use super::encoding::{CallReply, EncodedBatch};
use super::error::ConnectionError;
use super::keys::create_own_key;
use super::node::{Link, Node};
use super::queued::{CallOutcome, Delivery, QueuedCall};
use super::router::Router;
use super::script::Operation;
use crate::sync::lock_mutex;

/// After this long without a reply, a firewall may have dropped the connection silently.
const MAX_TRUSTED_IDLE_TIME: Duration = Duration::from_secs(1);

/// Numbers every reply in this process, in the order of arrival.
static REPLY_SEQUENCE: AtomicU64 = AtomicU64::new(1);

/// Carries one batch at a time. The server records the lane's last reply, so a batch can be sent again.
pub struct Lane {
    id: String,
    sequence: u64,
}

impl Lane {
    pub fn new() -> Self {
        Self { id: create_random_id(), sequence: 0 }
    }
}

pub struct Batch {
    router: Arc<Router>,
    node: Arc<Node>,
    lane: Lane,
    /// The calls of each script call that has no reply yet.
    groups: Vec<Vec<QueuedCall>>,
}

fn is_redirect(error: &RedisError) -> bool {
    matches!(error.code(), Some("MOVED" | "ASK" | "TRYAGAIN" | "CROSSSLOT"))
        || matches!(error.kind(), ErrorKind::Server(ServerErrorKind::CrossSlot))
}

impl Batch {
    pub fn new(
        router: Arc<Router>,
        node: Arc<Node>,
        mut lane: Lane,
        calls: Vec<QueuedCall>,
    ) -> Self {
        let mut groups: Vec<Vec<QueuedCall>> = Vec::new();
        let call_count = calls.len();
        for queued in calls {
            let can_join = |first: &QueuedCall| {
                first.slot == queued.slot
                    && [first.delivery, queued.delivery] == [Delivery::Batched; 2]
                    && first.settings.service_prefix == queued.settings.service_prefix
            };
            let index = groups.iter().position(|group| can_join(&group[0])).unwrap_or_else(|| {
                groups.push(Vec::with_capacity(if queued.slot.is_none() { call_count } else { 1 }));
                groups.len() - 1
            });
            groups[index].push(queued);
        }
        lane.sequence += 1;
        Self { router, node, lane, groups }
    }

    pub async fn send_batch(mut self) -> Lane {
        let calls = || self.groups.iter().flatten();
        let deadline = calls().map(QueuedCall::get_deadline).min().expect("a batch has a call");
        let timeout = self.groups[0][0].settings.timeout;
        let result = timeout_at(deadline, self.send_with_retry(timeout)).await;
        if let Err(cause) = result.unwrap_or_else(|_| Err(ConnectionError::from_timeout(timeout))) {
            let failed: Vec<_> = self.groups.into_iter().flatten().collect();
            if !failed.is_empty() {
                self.node.start_outage(&self.router, &cause, &failed);
            }
            failed.into_iter().for_each(|queued| queued.fail_call(cause.clone()));
        }
        self.lane
    }

    /// A new connection cures one that was closed, dropped while idle, or on a demoted primary.
    async fn send_with_retry(&mut self, timeout: Duration) -> Result<(), ConnectionError> {
        let was_idle = lock_mutex(&self.node.link).initialized()
            && lock_mutex(&self.node.replied_at).elapsed() > MAX_TRUSTED_IDLE_TIME;
        let can_repeat = self.groups.iter().all(|group| group[0].delivery == Delivery::Batched);
        match self.send_on_link(timeout).await {
            Err(cause) if can_repeat && cause.is_outage() && (was_idle || !cause.is_timeout()) => {
                self.send_on_link(timeout).await
            }
            result => result,
        }
    }

    async fn send_on_link(&mut self, timeout: Duration) -> Result<(), ConnectionError> {
        let (router, node) = (Arc::clone(&self.router), Arc::clone(&self.node));
        let link = {
            let mut link = lock_mutex(&node.link);
            if link
                .get()
                .is_some_and(|connected| connected.as_ref().is_ok_and(|open| open.is_replaced()))
            {
                *link = Link::default();
            }
            Arc::clone(&link)
        };
        let connect = || async {
            let (start, connecting) =
                (Instant::now(), router.target.open_connection(node.address.as_ref()));
            // The handshake takes several round trips.
            router.target.limit_time(2 * timeout, || start, Box::pin(connecting)).await?
        };
        let result = match link.get_or_init(connect).await {
            Ok(connection) => self.send_groups(&**connection, timeout).await,
            Err(cause) => Err(cause.clone()),
        };
        let mut current = lock_mutex(&node.link);
        if result.is_err() && Arc::ptr_eq(&current, &link) {
            *current = Link::default();
        }
        result
    }

    /// Leaves the groups that have failed. The timeout counts from the connection's last reply, so a
    /// node that is working through earlier batches is not down.
    async fn send_groups(
        &mut self,
        connection: &dyn Connection,
        timeout: Duration,
    ) -> Result<(), ConnectionError> {
        let (sent_at, mut results) = (Instant::now(), Vec::new());
        let run_group =
            async |index: usize| (index, self.run_script(connection, &self.groups[index]).await);
        let mut exchanges: FuturesUnordered<_> = (0..self.groups.len()).map(run_group).collect();
        let collect_results = async {
            while let Some(result) = exchanges.next().await {
                results.push(result);
            }
        };
        let get_start = || sent_at.max(*lock_mutex(&self.node.replied_at));
        let mut outcome = self.router.target.limit_time(timeout, get_start, collect_results).await;
        drop(exchanges);
        // Before a check's caller makes its next call.
        if self.groups.iter().flatten().all(|queued| queued.call.operation == Operation::Check)
            && outcome.is_ok()
            && results.iter().all(|(_, result)| result.as_ref().err().is_none_or(is_redirect))
        {
            self.node.end_outage(&self.router);
        }
        for (index, result) in results {
            match result {
                Ok(replies) => {
                    let calls = std::mem::take(&mut self.groups[index]);
                    calls
                        .into_iter()
                        .zip(replies)
                        .for_each(|(queued, reply)| self.finish_call(queued, reply));
                }
                Err(error) if is_redirect(&error) => {
                    let calls = std::mem::take(&mut self.groups[index]);
                    spawn_task(Arc::clone(&self.router).redirect_calls(calls, error));
                }
                Err(error) => outcome = Err(ConnectionError::from_redis(&error)),
            }
        }
        self.groups.retain(|group| !group.is_empty());
        outcome
    }

    fn finish_call(&self, queued: QueuedCall, reply: CallReply) {
        match reply {
            CallReply::Decided(reply) => queued.finish_call(CallOutcome::Replied(reply)),
            CallReply::Deferred => self.router.submit_call(queued),
            CallReply::Rejected(cause) => {
                queued.fail_call(ConnectionError::from_misconfiguration(cause))
            }
        }
    }

    async fn run_script(
        &self,
        connection: &dyn Connection,
        group: &[QueuedCall],
    ) -> RedisResult<Vec<CallReply>> {
        let QueuedCall { settings, slot, delivery, .. } = &group[0];
        let create_key = |slot, name| create_own_key(&settings.service_prefix, slot, name);
        let record_key = (*delivery == Delivery::Batched).then(|| create_key(*slot, &self.lane.id));
        // A proxy that shards sends a script to the server of its first key, which must always be the same.
        let first_key = slot.is_none().then(|| create_key(None, ""));
        // Longer than a batch can be sent again, by this task or by a `ClusterConnection`.
        let record_ttl =
            (8 * settings.timeout).clamp(Duration::from_secs(5), Duration::from_secs(600));
        let calls: Vec<_> = group.iter().map(|queued| &queued.call).collect();
        let batch = EncodedBatch::new(first_key.as_deref(), record_key.as_deref(), &calls);
        let system_time = std::time::UNIX_EPOCH.elapsed().map_or(0, crate::outcome::to_nanos);
        let server_time = system_time.wrapping_add(self.node.server_lead.load(Relaxed));
        let send_command = async |has_source| {
            let command = batch.to_command(self.lane.sequence, record_ttl, server_time, has_source);
            let value = connection.send_command(&command, *delivery == Delivery::Asking).await;
            if !value.as_ref().is_err_and(RedisError::is_io_error) {
                *lock_mutex(&self.node.replied_at) = Instant::now();
            }
            value
        };
        let value = match send_command(false).await {
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                send_command(true).await
            }
            result => result,
        };
        let first_sequence = REPLY_SEQUENCE.fetch_add(group.len() as u64, Relaxed);
        let parsed = match value? {
            Value::BulkString(bytes) => batch.parse_replies(&bytes, first_sequence),
            _ => None,
        };
        let (now, replies) =
            parsed.ok_or((ErrorKind::UnexpectedReturnType, "the script's reply is malformed"))?;
        self.node.server_lead.store(now.wrapping_mul(1_000).wrapping_sub(system_time), Relaxed);
        Ok(replies)
    }
}
