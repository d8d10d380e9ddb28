# MOVED
from stabgap_api.rest.dependencies import MAX_ID as MAX_ID
from stabgap_api.rest.dependencies import MAX_PAGE as MAX_PAGE
from stabgap_api.rest.dependencies import Id as Id
from stabgap_api.rest.dependencies import Cursor as Cursor
from stabgap_api.rest.dependencies import Limit as Limit
from stabgap_api.rest.dependencies import Number as Number
from stabgap_api.rest.dependencies import Ids as Ids
from stabgap_api.rest.dependencies import NO_NUL as NO_NUL
from stabgap_api.rest.dependencies import Service as Service
from stabgap_api.rest.dependencies import CurrentService as Ours
from stabgap_api.rest.dependencies import Received as Received
from stabgap_api.rest.dependencies import Body as Body
from stabgap_api.rest.dependencies import takes as takes
from stabgap_api.rest.responses import JsonResponse as Json
from stabgap_api.rest.responses import files_of as files_of
from stabgap_api.rest.responses import page as page
