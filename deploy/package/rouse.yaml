# The settings of rouse.service. /usr/share/doc/rouse/docs/service.md is the guide to this file.
# After a change to `actors`, run `systemctl reload rouse`. After any other, run `systemctl restart rouse`.

gateway:
  # Clients connect here. Write 0.0.0.0:8080 to let other machines in.
  listen: 127.0.0.1:8080

coordinator:
  # Commands such as `rouse ls` look for the service at these addresses. The second serves the status page.
  listen: 127.0.0.1:7400
  admin_listen: 127.0.0.1:7401

defaults:
  # Programs run as the user `rouse`, which can write in this folder.
  dir: /var/lib/rouse

actors:
  # This example is at http://hello.localhost:8080/
  hello:
    command: rouse-demo hello
    idle: 1m
