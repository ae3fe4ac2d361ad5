//! This module decides whether the socket that listens on a program's port may get the program's
//! requests. Any process on this machine can take a free port, so an open port alone proves nothing.

use std::{fs, net::SocketAddr};

use rouse_system::{keeper::Membership, sockets::Socket, tree};
use rustix::process::Pid;

/// The starts of the names of the processes that forward a container's published ports.
const FORWARDERS: [&str; 10] = [
    "docker-proxy",
    "dockerd",
    "com.docker.",
    "rootlesskit",
    "rootlessport",
    "conmon",
    "pasta",
    "passt",
    "slirp4netns",
    "gvproxy",
];

/// Who has a socket that may get a program's requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ListenerOwner {
    /// One of the program's own processes has the socket.
    Program,
    /// A container engine has it, which accepts connections before the container's program does.
    /// Its process is given if Rouse may inspect that.
    Forwarder(Option<Pid>),
}

/// Returns who has the socket that listens at `address`, or why it must get no request. The result
/// is `None` if the socket has been closed meanwhile. `users` are the ids of Rouse's user and the
/// program's. This reads much of `/proc` if the socket is a stranger's, and so may block.
pub fn owner_of(
    socket: Socket,
    address: SocketAddr,
    program: Membership,
    users: [u32; 2],
) -> Result<Option<ListenerOwner>, String> {
    // A program that has just started is among the newest processes, which spares the search.
    let is_own = |pid| socket.is_held_by(pid).unwrap_or(false) && program.includes(pid);
    if tree::newest_ids().any(is_own) {
        return Ok(Some(ListenerOwner::Program));
    }
    // A search can miss a socket that passes from one process to another, as when a daemon forks.
    match judge(socket, program, users).or_else(|_| judge(socket, program, users)) {
        Ok(owner) => Ok(Some(owner)),
        Err(_) if Socket::listening_at(address) != Some(socket) => Ok(None),
        Err(who) => Err(format!(
            "{who} listens on its port, {}, and is not one of its processes; free the port, or write `listener: any` if that is meant",
            address.port()
        )),
    }
}

/// Returns the socket's owner, or a description of the stranger that has it.
fn judge(socket: Socket, program: Membership, users: [u32; 2]) -> Result<ListenerOwner, String> {
    // Anybody can give a process a forwarder's name, so the socket's user counts too.
    let is_trusted_user = socket.uid == 0 || users.contains(&socket.uid);
    let mut stranger = None;
    for pid in socket.holders(program.keeper) {
        if program.includes(pid) {
            return Ok(ListenerOwner::Program);
        }
        let name = name_of(pid);
        if is_trusted_user && FORWARDERS.iter().any(|start| name.starts_with(start)) {
            return Ok(ListenerOwner::Forwarder(Some(pid)));
        }
        stranger.get_or_insert(format!("`{name}` (process {})", pid.as_raw_pid()));
    }
    // Rouse may not inspect a process that has gained a capability, even one of its own.
    let has_hidden_process =
        || program.processes().iter().any(|one| socket.is_held_by(one.pid).is_err());
    match stranger {
        Some(stranger) => Err(stranger),
        None if is_trusted_user && has_hidden_process() => Ok(ListenerOwner::Program),
        None if socket.uid == 0 => Ok(ListenerOwner::Forwarder(None)),
        None => Err(format!("a process of the user with id {}", socket.uid)),
    }
}

fn name_of(pid: Pid) -> String {
    let name = fs::read(tree::proc_path(pid, "comm")).unwrap_or_default();
    rouse_system::printable(String::from_utf8_lossy(&name).trim_end())
}
