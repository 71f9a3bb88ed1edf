# docker build -t dlio .                    for Kubernetes Jobs, torchrun and Apptainer
# docker build -t dlio-ssh --target ssh .   for the MPI Operator
# BASE needs python3 with venv, and glibc. For the ssh target it also needs apt.
ARG BASE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE} AS build
WORKDIR /src
COPY . .
# The byte code stays: on a read-only root, every rank would otherwise compile it at every start.
RUN python3 -m venv /opt/dlio \
 && /opt/dlio/bin/pip install --no-cache-dir ".[all,mpich]" \
 && /opt/dlio/bin/pip uninstall --yes pip setuptools \
 && find /opt/dlio -type d -name tests -prune -exec rm -r {} +

FROM ${BASE} AS runtime
COPY --from=build /opt/dlio /opt/dlio
RUN useradd --uid 10001 --create-home --password '*' dlio && install -d -m 1777 /results
# Any user id can write to this HOME.
ENV PATH=/opt/dlio/bin:$PATH HOME=/tmp
WORKDIR /results
# A number, so that Kubernetes can check runAsNonRoot.
USER 10001:10001
CMD ["dlio", "--help"]

# ssh refuses a user id that is not in /etc/passwd, so this target runs only as 10001.
FROM runtime AS ssh
USER 0
# Host keys that an image holds are known to all who can pull it. The operator mounts one key for each job, which
# serves as host key too. Its folder belongs to root, which StrictModes would refuse.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends openssh-client openssh-server \
 && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
 && printf '%s\n' 'Port 2222' 'HostKey /home/dlio/.ssh/id_rsa' 'PidFile none' 'StrictModes no' \
      'AuthenticationMethods publickey' 'DisableForwarding yes' > /etc/ssh/sshd_config \
 && printf '%s\n' 'Port 2222' 'BatchMode yes' 'StrictHostKeyChecking no' 'UserKnownHostsFile /dev/null' \
      'LogLevel ERROR' > /etc/ssh/ssh_config
USER 10001:10001
CMD ["/usr/sbin/sshd", "-De"]

# The last stage is the default target.
FROM runtime
