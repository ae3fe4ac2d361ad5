//! `/suspend` and `/list`.

use std::sync::Arc;

use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{Platform, Reply};
use crate::{
    server::{Answer, respond},
    wait::{ms, until, until_some},
};

const PAGE: usize = 1000;

impl Platform {
    pub fn on_suspend(&self, actor: &str, reply: Reply) {
        self.script(actor, |script| script.suspend = reply);
    }

    pub fn remove_list(&self) {
        self.state.lock().has_no_list = true;
    }

    pub fn suspend_calls(&self, actor: &str) -> usize {
        self.with(actor, |actor| actor.suspend_tokens.len())
    }

    pub async fn until_suspend_calls(&self, actor: &str, count: usize) {
        let what = format!("{actor} has had {count} suspend calls");
        until(&what, async || self.suspend_calls(actor) >= count).await;
    }

    /// When each began.
    pub fn stops(&self, actor: &str) -> Vec<Instant> {
        self.with(actor, |actor| actor.stops.clone())
    }

    pub fn most_stops_at_once(&self) -> usize {
        self.state.lock().most_stops_at_once
    }

    /// Returns when its last stop began.
    pub async fn until_asleep(&self, actor: &str) -> Instant {
        let stopped = async || self.stops(actor).pop().filter(|_| self.host(actor).is_none());
        until_some(&format!("{actor} is asleep"), stopped).await
    }

    pub(super) fn list(&self, cursor: Option<&str>) -> Answer {
        let state = self.state.lock();
        if state.has_no_list {
            return respond(404, "");
        }
        let running = state.actors.iter().filter(|(_, actor)| actor.host.is_some());
        let mut page: Vec<_> =
            running.map(|(name, _)| &**name).filter(|name| Some(*name) > cursor).collect();
        page.sort_unstable();
        page.truncate(PAGE);
        respond(200, json!({"actors": page, "cursor": page.get(PAGE - 1)}).to_string())
    }

    pub(super) async fn answer_suspend(self: &Arc<Self>, name: &str, token: u64) -> Answer {
        self.with(name, |actor| actor.suspend_tokens.push(token));
        if let Some(answer) = self.scripted(name, |script| script.suspend).await {
            return Some(answer);
        }
        let is_stale = self.with(name, |actor| actor.resumes.iter().any(|call| call.token > token));
        if is_stale {
            return respond(409, "a higher token has been seen");
        }
        self.begin_stop(name);
        self.until_stop_ends(name).await;
        respond(200, "")
    }

    pub(super) async fn until_stop_ends(&self, actor: &str) {
        while self.with(actor, |actor| actor.is_stopping) {
            sleep(ms(5)).await;
        }
    }

    /// It goes on if its caller dies.
    fn begin_stop(self: &Arc<Self>, name: &str) {
        let host = self.with(name, |actor| {
            let host = actor.host.clone().filter(|_| !actor.is_stopping)?;
            actor.is_stopping = true;
            actor.stops.push(Instant::now());
            Some(host)
        });
        let (Some(host), this, name) = (host, self.clone(), name.to_owned()) else { return };
        let (script, is_shared) = (self.script_of(&name), host.tenant().as_ref() != Some(&name));
        {
            let mut state = self.state.lock();
            state.stops_under_way += 1;
            state.most_stops_at_once = state.most_stops_at_once.max(state.stops_under_way);
        }
        host.set_stopping(!is_shared);
        tokio::spawn(async move {
            sleep(script.stop_time).await;
            if !is_shared {
                host.close().await;
                host.set_stopping(false);
            }
            this.state.lock().stops_under_way -= 1;
            this.with(&name, |actor| (actor.host, actor.is_stopping) = (None, false));
            if !is_shared && script.route_ttl_ms > 0 {
                sleep(ms(script.route_ttl_ms)).await;
                this.state.lock().vacant_hosts.push(host);
            }
        });
    }
}
