FROM localhost/test
RUN echo dev:x:1234:1234::/home/dev:/bin/sh >> /etc/passwd
USER dev
ENTRYPOINT ["/bin/sh", "-c", "touch /tmp/entered; exec \"$@\"", "sh"]
