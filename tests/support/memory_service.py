"""A second provider of buckets, kept in memory: all that a new one has to write."""

import errno
import itertools

from jaxresume.storage.service import Conflict
from jaxresume.storage.store import File, Retries


class MemoryService:
    def __init__(self):
        self._objects, self._generations = {}, itertools.count(1)

    def prepare(self, url):
        pass

    remove_empty = warn_of_billed_deletions = kvstore = prepare

    def require_preconditions(self, url, content, limits=None):
        pass

    def limit_libraries(self):
        return Retries("s3_request_retries", "/tensorstore/kvstore/s3/retries", 60)

    def find(self, url, limits=None):
        generation, content = self._objects.get(url, (0, b""))
        return File(url, len(content), generation) if generation else None

    def listing(self, prefix, delimiter=None):
        names = [url.removeprefix(prefix) for url in self._objects if url.startswith(prefix)]
        deeper = [name for name in names if delimiter and delimiter in name]
        folders = {prefix + name.split(delimiter)[0] + delimiter for name in deeper}
        return [self.find(prefix + name) for name in names if name not in deeper], sorted(folders)

    def read(self, url, generation=None, limits=None):
        stored, content = self._objects.get(url, (0, None))
        return content if generation in (None, stored) else None

    def read_part(self, found, start, count):
        return self.read(found.path, found.generation)[start : start + count]

    def write(self, url, content, over=None, limits=None):
        if over not in (None, self._objects.get(url, (0,))[0]):
            raise Conflict(errno.EEXIST, "another writer has changed it", url)
        self._objects[url] = next(self._generations), content
        return self._objects[url][0]

    def upload(self, file, url):
        self.write(url, file.read_bytes())

    def copy(self, source, target):
        self.write(target, self.read(source.path, source.generation))

    def delete(self, found, limits=None):
        if self.read(found.path, found.generation) is not None:
            del self._objects[found.path]
