//! The budget, each connection's account in it, and the charges to an account.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::pool::{Pool, PoolKind, Share, WaiterKey};

/// A connection may use this much of each pool without being counted, so small requests never wait.
pub(crate) const CONNECTION_ALLOWANCE: usize = 8 << 10;
/// Limits and charges are capped at this, so that their sums cannot overflow.
const MAX_LIMIT: usize = usize::MAX / 1024;
const MAX_NAME_LEN: usize = 128;

#[derive(Debug)]
pub(crate) struct MemoryBudget {
    /// Indexed by [`PoolKind`].
    pools: [Pool; 2],
    /// Keyed by the hash of an [`Owner`], because a peer's name may be of any length.
    shares: Mutex<HashMap<u64, Weak<Share>>>,
    hasher: RandomState,
}

#[derive(Hash)]
enum Owner<'a> {
    Application(&'a str),
    /// The connections from this host whose application is not yet known.
    Host(&'a str),
}

impl MemoryBudget {
    /// Creates a budget of `limit` bytes: three quarters for requests, and the rest for buffers.
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        let limit = limit.min(MAX_LIMIT);
        Arc::new(Self {
            pools: [
                Pool::new(PoolKind::Requests, limit - limit / 4),
                Pool::new(PoolKind::Buffers, limit / 4),
            ],
            shares: Mutex::default(),
            hasher: RandomState::new(),
        })
    }

    /// The bytes in use, excluding each connection's allowance.
    pub(crate) fn used(&self) -> usize {
        self.pools.iter().map(Pool::used).sum()
    }

    /// Opens the account of a connection from `host`, which has authenticated as `identity` or not at all.
    pub(crate) fn open_account(self: &Arc<Self>, identity: Option<&str>, host: &str) -> MemoryAccount {
        let share = self.get_share(identity.map_or(Owner::Host(host), Owner::Application));
        let state = AccountState { share, application: identity.map(truncate_name), used: [0; 2] };
        MemoryAccount(Arc::new(AccountInner { budget: self.clone(), state: Mutex::new(state) }))
    }

    fn get_share(&self, owner: Owner<'_>) -> Arc<Share> {
        let key = self.hasher.hash_one(owner);
        let mut shares = self.shares.lock();
        if let Some(share) = shares.get(&key).and_then(Weak::upgrade) {
            return share;
        }
        if shares.len() == shares.capacity() {
            shares.retain(|_, share| share.strong_count() > 0);
            // Amortizes the scan.
            let live_count = shares.len();
            shares.reserve(live_count);
        }
        let share = Arc::default();
        shares.insert(key, Arc::downgrade(&share));
        share
    }
}

/// The memory of one connection. Clones share the account.
#[derive(Clone, Debug)]
pub(crate) struct MemoryAccount(Arc<AccountInner>);

#[derive(Debug)]
struct AccountInner {
    budget: Arc<MemoryBudget>,
    state: Mutex<AccountState>,
}

#[derive(Debug)]
struct AccountState {
    share: Arc<Share>,
    /// Truncated, because it is only for logs.
    application: Option<Box<str>>,
    /// The sum of the charges, indexed by [`PoolKind`].
    used: [usize; 2],
}

impl MemoryAccount {
    /// An account that never waits, for a client's connection.
    pub(crate) fn unlimited() -> Self {
        MemoryBudget::new(usize::MAX).open_account(None, "")
    }

    /// Returns the name of the connection's application, if it is known.
    pub(crate) fn get_application(&self) -> Option<Box<str>> {
        self.0.state.lock().application.clone()
    }

    /// Creates an empty charge to the pool `kind`.
    pub(crate) fn create_charge(&self, kind: PoolKind) -> MemoryCharge {
        MemoryCharge { account: self.clone(), kind, len: 0, waiter_key: None }
    }

    /// The amount by which the free memory of the pool `kind` exceeds this application's usage.
    pub(crate) fn get_headroom(&self, kind: PoolKind) -> usize {
        self.get_pool(kind).get_headroom(&self.0.state.lock().share)
    }

    /// The bytes that this connection holds beyond its allowance, in both pools.
    pub(crate) fn counted_len(&self) -> usize {
        self.0.state.lock().used.into_iter().map(subtract_allowance).sum()
    }

    /// Whether this connection holds memory of a pool in which its own application, or a smaller one, is waiting.
    pub(crate) fn is_blocking_waiters(&self) -> bool {
        let state = self.0.state.lock();
        let mut pools = self.0.budget.pools.iter().zip(state.used);
        pools.any(|(pool, used)| subtract_allowance(used) > 0 && pool.is_blocking_waiters(&state.share))
    }

    fn get_pool(&self, kind: PoolKind) -> &Pool {
        &self.0.budget.pools[kind as usize]
    }
}

fn truncate_name(name: &str) -> Box<str> {
    name[..name.floor_char_boundary(MAX_NAME_LEN)].into()
}

fn subtract_allowance(used: usize) -> usize {
    used.saturating_sub(CONNECTION_ALLOWANCE)
}

/// Memory that a handler retains for its connection, counted against the server's budget until this is dropped.
///
/// Create one with [`TransportClient::memory_charge`](crate::TransportClient::memory_charge). While the
/// application is over its share of [`server_memory_limit`](crate::TransportConfig::server_memory_limit), the
/// server delays reading its calls. So state that is proportional to the size of a call stays bounded.
#[derive(Debug)]
pub struct MemoryCharge {
    account: MemoryAccount,
    kind: PoolKind,
    len: usize,
    waiter_key: Option<WaiterKey>,
}

impl MemoryCharge {
    /// Sets the charge to `len` bytes. It never waits or fails.
    pub fn resize(&mut self, len: usize) {
        let pool = self.account.get_pool(self.kind);
        let len = len.min(MAX_LIMIT);
        if len == self.len {
            return;
        }
        let mut state = self.account.0.state.lock();
        let old_used = state.used[self.kind as usize];
        let new_used = old_used - self.len + len;
        state.used[self.kind as usize] = new_used;
        pool.update_usage(&state.share, subtract_allowance(old_used), subtract_allowance(new_used));
        self.len = len;
    }

    /// Assigns all of the connection's memory to the share of the application `name`. This has no effect if the
    /// connection has authenticated or has already been assigned. Until then, connections from one host share.
    pub fn set_application(&self, name: &str) {
        let AccountInner { budget, state } = &*self.account.0;
        let mut state = state.lock();
        if state.application.is_some() {
            return;
        }
        let share = budget.get_share(Owner::Application(name));
        for (pool, used) in budget.pools.iter().zip(state.used) {
            pool.update_usage(&share, 0, subtract_allowance(used));
            pool.update_usage(&state.share, subtract_allowance(used), 0);
        }
        state.share = share;
        state.application = Some(truncate_name(name));
    }

    /// Creates an empty charge to the share of `application` in the same budget. It belongs to no connection, so
    /// it suits state that outlives this one.
    #[must_use]
    pub fn create_detached(&self, application: &str) -> Self {
        self.account.0.budget.open_account(Some(application), "").create_charge(self.kind)
    }

    pub(crate) fn account(&self) -> &MemoryAccount {
        &self.account
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The limit of the charge's pool.
    pub(crate) fn pool_limit(&self) -> usize {
        self.account.get_pool(self.kind).limit()
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.waiter_key.is_some()
    }

    pub(crate) fn cancel_wait(&mut self) {
        if let Some(key) = self.waiter_key.take() {
            self.account.get_pool(self.kind).cancel_wait(key);
        }
    }

    /// Grows the charge by `len` once that fits in the connection's allowance or in its application's share.
    pub(crate) fn poll_grow(&mut self, cx: &mut Context<'_>, len: usize) -> Poll<()> {
        let pool = self.account.get_pool(self.kind);
        let mut state = self.account.0.state.lock();
        let old_used = state.used[self.kind as usize];
        let counted_len = subtract_allowance(old_used + len) - subtract_allowance(old_used);
        if counted_len > 0 {
            ready!(pool.poll_acquire(cx, &state.share, counted_len, &mut self.waiter_key));
        } else if let Some(key) = self.waiter_key.take() {
            pool.cancel_wait(key);
        }
        state.used[self.kind as usize] += len;
        self.len += len;
        Poll::Ready(())
    }

    /// Waits until the application's usage of the pool is within its share.
    pub(crate) fn poll_within_share(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let pool = self.account.get_pool(self.kind);
        let state = self.account.0.state.lock();
        if self.waiter_key.is_none() && pool.can_admit(&state.share, 0) {
            return Poll::Ready(());
        }
        pool.poll_acquire(cx, &state.share, 0, &mut self.waiter_key)
    }
}

impl Drop for MemoryCharge {
    fn drop(&mut self) {
        self.cancel_wait();
        self.resize(0);
    }
}
