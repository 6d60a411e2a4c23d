//! A node client: one node's connection, its queue of calls, and whether it is answering.
//!
//! One batch is in flight at a time. The calls that queue up meanwhile form the next, so a lone
//! call waits for no timer. The timeout applies to a batch in flight, never to the queue, so a node client
//! is judged by whether replies are arriving.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ::redis::{ErrorKind, RedisError, RedisResult, ServerErrorKind, Value};
use futures_util::future::join_all;
use tokio::sync::{mpsc, oneshot};

use super::connection::{Connection, NodeAddress, create_random_id};
use super::encoding::EncodedBatch;
use super::keys::create_record_key;
use super::router::{DRIVER, Router};
use super::script::{Call, Reply};

/// Bounds how long one script holds the server.
const MAX_BATCH_CALLS: usize = 128;

const PROBE_INTERVAL: Duration = Duration::from_millis(200);

/// How long to wait while a cluster slot is being moved.
const REDIRECT_DELAY: Duration = Duration::from_millis(10);

/// After this long without a reply, a firewall may have dropped the connection silently.
const MAX_TRUSTED_IDLE_TIME: Duration = Duration::from_secs(1);

/// Numbers every reply in this process, in the order of arrival.
static REPLY_SEQUENCE: AtomicU64 = AtomicU64::new(1);

/// A server's settings for its calls.
pub struct CallSettings {
    pub timeout: Duration,
    pub service_prefix: String,
}

pub enum CallOutcome {
    Replied(Reply),
    /// The server is a cluster, and the call's keys are in several slots.
    NeedsSplit,
}

pub struct QueuedCall {
    pub call: Call,
    pub settings: Arc<CallSettings>,
    pub slot: Option<u16>,
    /// When the call was first redirected.
    pub redirected_at: Option<Instant>,
    pub sender: oneshot::Sender<CallOutcome>,
}

impl QueuedCall {
    pub fn request_split(self) {
        let _ = self.sender.send(CallOutcome::NeedsSplit);
    }
}

pub struct NodeClient {
    pub node: Option<NodeAddress>,
    /// Only the client's task writes it, and it guards no other data.
    pub is_down: Arc<AtomicBool>,
    sender: mpsc::UnboundedSender<QueuedCall>,
}

impl NodeClient {
    /// The task ends when the client is dropped.
    pub fn spawn_client(router: &Arc<Router>, node: Option<NodeAddress>) -> Arc<Self> {
        let ((sender, receiver), is_down) =
            (mpsc::unbounded_channel(), Arc::new(AtomicBool::new(false)));
        let task = NodeTask {
            server_lead: AtomicU64::new(0),
            router: Arc::downgrade(router),
            node: node.clone(),
            is_down: Arc::clone(&is_down),
            receiver,
            connection: None,
            replied_at: Instant::now(),
            id: create_random_id(),
            sequence: 0,
        };
        // The task logs to the subscriber of the first caller.
        DRIVER.spawn(tracing::instrument::WithSubscriber::with_current_subscriber(
            task.run_batches(),
        ));
        Arc::new(Self { node, is_down, sender })
    }

    pub fn enqueue_call(&self, queued: QueuedCall) {
        if !self.is_down.load(Relaxed) {
            let _ = self.sender.send(queued);
        }
    }
}

struct NodeTask {
    /// How far the server's clock was last ahead of this system's, wrapping.
    server_lead: AtomicU64,
    router: Weak<Router>,
    node: Option<NodeAddress>,
    is_down: Arc<AtomicBool>,
    receiver: mpsc::UnboundedReceiver<QueuedCall>,
    connection: Option<Arc<dyn Connection>>,
    replied_at: Instant,
    id: String,
    /// The number of the batch in flight. It stays the same when the batch is sent again.
    sequence: u64,
}

/// The calls of one script call.
struct SlotGroup {
    slot: Option<u16>,
    settings: Arc<CallSettings>,
    calls: Vec<QueuedCall>,
}

fn is_redirect(error: &RedisError) -> bool {
    matches!(error.code(), Some("MOVED" | "ASK" | "TRYAGAIN" | "CROSSSLOT"))
        || matches!(error.kind(), ErrorKind::Server(ServerErrorKind::CrossSlot))
}

impl NodeTask {
    async fn run_batches(mut self) {
        let mut calls = Vec::new();
        while self.receiver.recv_many(&mut calls, MAX_BATCH_CALLS).await > 0 {
            let Some(router) = self.router.upgrade() else { return };
            let (slot, settings) = (calls[0].slot, Arc::clone(&calls[0].settings));
            let mut groups = BTreeMap::new();
            for queued in calls.drain(..) {
                let create_group = || SlotGroup {
                    slot: queued.slot,
                    settings: Arc::clone(&queued.settings),
                    calls: Vec::new(),
                };
                groups.entry(queued.slot).or_insert_with(create_group).calls.push(queued);
            }
            let mut groups: Vec<_> = groups.into_values().collect();
            if let Err(error) = self.execute_groups(&router, &mut groups, settings.timeout).await {
                self.is_down.store(true, Relaxed);
                tracing::warn!(%error, node = ?self.node, "Redis is not answering; the fallback decides until it does");
                drop((groups, router));
                self.wait_for_recovery(slot, settings).await;
            }
        }
    }

    /// Answers or redirects every group that it removes from `groups`.
    async fn execute_groups(
        &mut self,
        router: &Arc<Router>,
        groups: &mut Vec<SlotGroup>,
        timeout: Duration,
    ) -> RedisResult<()> {
        self.sequence += 1;
        let (was_idle, mut redirected) = (
            self.connection.is_some() && self.replied_at.elapsed() > MAX_TRUSTED_IDLE_TIME,
            Vec::new(),
        );
        let mut result = self.send_groups(router, groups, &mut redirected, timeout).await;
        // A new connection cures one that was closed, dropped while idle, or on a demoted primary.
        if result.as_ref().is_err_and(|error| was_idle || !error.is_timeout()) {
            result = self.send_groups(router, groups, &mut redirected, timeout).await;
        }
        if !redirected.is_empty() {
            if redirected.iter().any(|queued: &QueuedCall| queued.redirected_at.is_some()) {
                tokio::time::sleep(REDIRECT_DELAY).await;
            }
            router.refresh_slots(2 * timeout).await?;
            for mut queued in redirected {
                if queued.redirected_at.get_or_insert_with(Instant::now).elapsed() < 4 * timeout {
                    router.submit_call(queued);
                }
            }
        }
        result
    }

    async fn send_groups(
        &mut self,
        router: &Router,
        groups: &mut Vec<SlotGroup>,
        redirected: &mut Vec<QueuedCall>,
        timeout: Duration,
    ) -> RedisResult<()> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            // The handshake takes several round trips.
            None => {
                router
                    .target
                    .limit_time(2 * timeout, router.target.open_connection(self.node.as_ref()))
                    .await?
            }
        };
        let exchanges = join_all(groups.iter().map(|group| self.run_script(&*connection, group)));
        let results = router.target.limit_time(timeout, async { Ok(exchanges.await) }).await?;
        let mut failure = None;
        for (group, result) in std::mem::take(groups).into_iter().zip(results) {
            match result {
                Ok(replies) => {
                    for (queued, reply) in group.calls.into_iter().zip(replies) {
                        match reply {
                            Some(reply) => _ = queued.sender.send(CallOutcome::Replied(reply)),
                            None if router.has_reported_foreign_key.swap(true, Relaxed) => {}
                            None => tracing::error!(
                                "a Redis key holds foreign data; the fallback decides for it"
                            ),
                        }
                    }
                }
                Err(error) if is_redirect(&error) => redirected.extend(group.calls),
                Err(error) => {
                    failure = Some(error);
                    groups.push(group);
                }
            }
        }
        failure.map_or(Ok(()), Err)?;
        (self.connection, self.replied_at) = (Some(connection), Instant::now());
        Ok(())
    }

    async fn run_script(
        &self,
        connection: &dyn Connection,
        group: &SlotGroup,
    ) -> RedisResult<Vec<Option<Reply>>> {
        let record_key = create_record_key(&group.settings.service_prefix, &self.id, group.slot);
        // Longer than a batch can be sent again, by this task or by a `ClusterConnection`.
        let record_ttl = (8 * group.settings.timeout)
            .clamp(Duration::from_secs(5), Duration::from_secs(600))
            .as_millis() as u64;
        let calls: Vec<_> = group.calls.iter().map(|queued| &queued.call).collect();
        let batch = EncodedBatch::new(&record_key, &calls);
        let system_time = std::time::UNIX_EPOCH.elapsed().map_or(0, crate::outcome::to_nanos);
        let server_time = system_time.wrapping_add(self.server_lead.load(Relaxed));
        let create_command =
            |has_source| batch.to_command(self.sequence, record_ttl, server_time, has_source);
        let value = match connection.send_command(&create_command(false)).await {
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                connection.send_command(&create_command(true)).await
            }
            result => result,
        };
        let Value::BulkString(bytes) = value? else {
            return Err(
                (ErrorKind::UnexpectedReturnType, "the script's reply is not a string").into()
            );
        };
        let first_sequence = REPLY_SEQUENCE.fetch_add(group.calls.len() as u64, Relaxed);
        let replies = batch.parse_replies(&bytes, first_sequence);
        if let Some(reply) = replies.iter().flatten().flatten().next() {
            self.server_lead
                .store(reply.now.wrapping_mul(1_000).wrapping_sub(system_time), Relaxed);
        }
        replies.ok_or_else(|| {
            (ErrorKind::UnexpectedReturnType, "the script's reply is too short").into()
        })
    }

    /// Probes with an empty batch on a new connection. Its write fails wherever a charge would.
    async fn wait_for_recovery(&mut self, slot: Option<u16>, settings: Arc<CallSettings>) {
        let timeout =
            settings.timeout.clamp(Duration::from_millis(250), Duration::from_millis(750));
        loop {
            // Dropping the queued calls sends them to the fallback.
            let next_probe = tokio::time::Instant::now() + PROBE_INTERVAL;
            while let Ok(Some(_)) = tokio::time::timeout_at(next_probe, self.receiver.recv()).await
            {
            }
            let Some(router) = self.router.upgrade() else { return };
            if self.node.is_some() {
                let _unreachable = router.refresh_slots(2 * timeout).await;
            }
            self.sequence += 1;
            let mut groups =
                vec![SlotGroup { slot, settings: Arc::clone(&settings), calls: Vec::new() }];
            // A closed client's node has lost its slots to another.
            if self.receiver.is_closed()
                || self.send_groups(&router, &mut groups, &mut Vec::new(), timeout).await.is_ok()
            {
                tracing::info!(node = ?self.node, "Redis is answering again");
                self.is_down.store(false, Relaxed);
                return router.report_recovery();
            }
        }
    }
}
