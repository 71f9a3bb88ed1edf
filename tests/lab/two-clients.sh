# Sourced by the scripts that serve one file system: it starts the script again in private namespaces, which end with the command.
# There a link named client0 leads to 10.77.0.1, on which `server COMMAND...` runs a command. LAB_RATE=400mbit gives it a known speed.
# The script then mounts a client at each of shared, a and b in $LAB_WORK, and at uncached one that caches nothing.
set -eu
if [ $$ != 1 ]; then
  LAB_WORK=$(mktemp -d /tmp/lab.XXXXXX) && export LAB_WORK && trap 'rm -rf "$LAB_WORK"' EXIT
  unshare --net --mount --pid --fork --kill-child --mount-proc "$0" "$@"
  exit
fi
export LAB_SHARED=$LAB_WORK/shared LAB_MOUNTS=$LAB_WORK LAB_SERVER=$LAB_WORK/uncached
mount -t tmpfs lab /run; mount -t sysfs sys /sys; mkdir "$LAB_WORK"/{shared,a,b,uncached}
ip netns add server; ip link add client0 type veth peer name server0 netns server
server() { nsenter --net=/run/netns/server "$@"; }
ip addr add 10.77.0.2/24 dev client0; server ip addr add 10.77.0.1/24 dev server0
for link in lo client0; do ip link set $link up; done; for link in lo server0; do server ip link set $link up; done
if [ -n "${LAB_RATE:-}" ]; then
  tc qdisc add dev client0 root tbf rate "$LAB_RATE" burst 256kb latency 50ms
  server tc qdisc add dev server0 root tbf rate "$LAB_RATE" burst 256kb latency 50ms
fi

start() {  # FUNCTION: runs it in $LAB_WORK, and shows what it printed only if it fails
  (cd "$LAB_WORK"; "$1") > "$LAB_WORK/log" 2>&1 </dev/null &
  wait $! || { echo "The file system did not start:"; tail -n 20 "$LAB_WORK/log"; exit 125; } >&2
}
