"""Just enough of the TPU API for the real gcloud to create, list and delete a queued resource.

It prints its port, and appends each resource that it is asked to make to the file named. It also
plays a worker's metadata server, and logs who asks for each deletion.
"""

import http.server
import json
import sys
from urllib.parse import parse_qs, urlsplit

resources = {}
METADATA = {
    "project/project-id": "its-own",
    "instance/service-accounts/default/token": '{"access_token":"t0.k-en","expires_in":3599}',
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        url = urlsplit(self.path)
        name = f"{url.path.removeprefix('/v2/')}/{parse_qs(url.query)['queuedResourceId'][0]}"
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with open(sys.argv[1], "a") as file:
            print(json.dumps(asked), file=file)
        failed = {"state": "FAILED", "failedData": {"error": {"message": "No capacity"}}}
        suspended = {"state": "SUSPENDED", "stateInitiator": "USER"}
        states = [failed] if "us-west4-a" in name else [{"state": "ACCEPTED"}, suspended]
        resources[name] = ({**asked, "name": name, "createTime": "2030-01-01T00:00:00Z"}, states)
        self.reply(self.operation())

    def do_DELETE(self):
        self.log_message("deletion by %s", self.headers["Authorization"])
        resources.pop(urlsplit(self.path).path.removeprefix("/v2/"), None)
        self.reply(self.operation())

    def do_GET(self):
        path = urlsplit(self.path).path.removeprefix("/v2/")
        if self.headers["Metadata-Flavor"] == "Google":
            self.reply(METADATA[path.removeprefix("/computeMetadata/v1/")])
        elif "/operations/" in path:
            self.reply(self.operation())
        elif path in resources:
            self.reply(resources[path][0])
        else:
            listed = [
                {**resource, "state": states.pop(0) if states[1:] else states[0]}
                for name, (resource, states) in resources.items()
                if name.startswith(path)
            ]
            self.reply({"queuedResources": listed})

    def operation(self):
        return {"name": "projects/p/locations/z/operations/1", "done": True, "response": {}}

    def reply(self, value):
        content = (value if isinstance(value, str) else json.dumps(value)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


if __name__ == "__main__":
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
